//! What the shim and the operator agree on, and the shim's decisions.
//!
//! The shim is the first process of every task container. Orders reach it in replies to its reports and through a
//! pod annotation; permits pass directly between a primary and its standby. [`machine::Machine`] turns those inputs
//! into what should happen to the task's processes. It does no I/O: the binary's `run` module does.

pub mod files;
pub mod machine;
pub mod protocol;
pub mod settings;
