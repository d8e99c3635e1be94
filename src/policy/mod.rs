//! Every decision, as a pure function: no I/O, and time only as an argument.
//!
//! [`placement`] picks a node for a pod, by its [`preference`] and then [`entropy`], [`drft`] or [`ant_colony`].
//! [`job`] moves a job's status one step on, and says which pods to write. [`rebalance`] plans moves.
//! The server, the plugin and the simulator all call these.

pub mod ant_colony;
pub mod backoff;
pub mod drft;
pub mod entropy;
pub mod job;
pub mod placement;
pub mod preference;
pub mod quota;
pub mod rebalance;
pub mod safety;
pub mod standby_room;
