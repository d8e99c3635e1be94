//! The environment variables that the operator sets for the shim.

use std::{env, net::IpAddr};

use anyhow::{Context, Result};
use evenkeel_shim::settings::{POD_IP_VARIABLE, SETTINGS_VARIABLE, Settings};

pub fn read_settings() -> Result<Settings> {
    let json = env::var(SETTINGS_VARIABLE).with_context(|| format!("cannot read ${SETTINGS_VARIABLE}"))?;
    serde_json::from_str(&json).with_context(|| format!("cannot parse ${SETTINGS_VARIABLE}"))
}

pub fn read_pod_ip() -> Result<IpAddr> {
    let address = env::var(POD_IP_VARIABLE).with_context(|| format!("cannot read ${POD_IP_VARIABLE}"))?;
    address.parse().with_context(|| format!("${POD_IP_VARIABLE} is {address:?}, which is not an IP address"))
}
