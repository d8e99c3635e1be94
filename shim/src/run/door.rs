//! Fencing leases on the wire: one UDP datagram each way, carrying the standby's secret.

use std::{
    net::{IpAddr, SocketAddr, UdpSocket},
    os::fd::{AsFd, BorrowedFd},
};

use anyhow::{Context, Result};
use evenkeel_shim::protocol::{Door, Permit};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

/// Bounds the time that a flood of datagrams can keep the main loop from stopping the task.
const MAX_DATAGRAMS_PER_RECEIVE: usize = 64;

#[derive(Serialize, Deserialize)]
struct Datagram {
    secret: String,
    permit: Permit,
    granted: bool,
}

/// A datagram that carried the right secret.
pub enum LeaseMessage {
    Request { permit: Permit, sender: SocketAddr },
    Grant(Permit),
}

pub struct LeaseSocket {
    socket: UdpSocket,
    own_endpoint: Door,
    is_standby: bool,
}

impl LeaseSocket {
    /// `port` is set for a standby. A primary's socket takes any free port.
    pub fn bind(ip: IpAddr, port: Option<u16>) -> Result<Self> {
        let socket = UdpSocket::bind((ip, port.unwrap_or(0))).context("cannot bind the UDP port for fencing leases")?;
        socket.set_nonblocking(true)?;
        let mut random = [0; 16];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let secret = format!("{:032x}", u128::from_ne_bytes(random));
        let own_endpoint = Door { address: socket.local_addr()?, secret };
        Ok(Self { socket, own_endpoint, is_standby: port.is_some() })
    }

    pub fn get_standby_endpoint(&self) -> Option<Door> {
        self.is_standby.then(|| self.own_endpoint.clone())
    }

    /// Returns the queued requests for this shim, and the queued grants from `standby`.
    pub fn receive_messages(&self, standby: Option<&Door>) -> Vec<LeaseMessage> {
        let mut messages = Vec::new();
        let mut buffer = [0; 512];
        for _ in 0..MAX_DATAGRAMS_PER_RECEIVE {
            let Ok((length, sender)) = self.socket.recv_from(&mut buffer) else { break };
            let Ok(Datagram { secret, permit, granted }) = serde_json::from_slice(&buffer[..length]) else { continue };
            if granted && standby.is_some_and(|standby| standby.secret == secret) {
                messages.push(LeaseMessage::Grant(permit));
            } else if !granted && secret == self.own_endpoint.secret {
                messages.push(LeaseMessage::Request { permit, sender });
            }
        }
        messages
    }

    pub fn send_request(&self, standby: &Door, permit: Permit) {
        self.send_datagram(standby.address, &Datagram { secret: standby.secret.clone(), permit, granted: false });
    }

    pub fn send_grant(&self, primary: SocketAddr, permit: Permit) {
        self.send_datagram(primary, &Datagram { secret: self.own_endpoint.secret.clone(), permit, granted: true });
    }

    /// A datagram that cannot be sent counts as lost, which the protocol tolerates.
    fn send_datagram(&self, address: SocketAddr, datagram: &Datagram) {
        let _ = self.socket.send_to(&serde_json::to_vec(datagram).expect("a datagram is plain data"), address);
    }
}

impl AsFd for LeaseSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
