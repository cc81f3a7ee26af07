//! Finds which process made a loopback connection, so that the proxy need not read what passes through it.

use std::io::{self, Read};
use std::path::PathBuf;

use socket2::{Domain, Protocol, Socket, Type};

const AF_NETLINK: i32 = 16;
const NETLINK_SOCK_DIAG: i32 = 4;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const AF_INET: u8 = 2;
const IPPROTO_TCP: u8 = 6;
const REQUEST_BYTES: u32 = 72;
/// Where `idiag_inode` lies in the reply.
const INODE_AT: usize = 84;

/// Whether `process` holds the socket with this inode.
pub fn holds(process: u32, inode: u32) -> bool {
    let socket = PathBuf::from(format!("socket:[{inode}]"));
    let descriptors = std::fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    descriptors.filter_map(|entry| std::fs::read_link(entry.path()).ok()).any(|target| target == socket)
}

/// The inode of the socket that connects one port of 127.0.0.1 to another. See sock_diag(7); `/proc/net/tcp` has
/// it too, but takes milliseconds to read.
pub fn inode(from_port: u16, to_port: u16) -> io::Result<u32> {
    let loopback = [127, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let (sequence_and_sender, any_state, any_interface, any_cookie) = ([0; 8], [0xff; 4], [0; 4], [0xff; 8]);
    let request: [&[u8]; _] = [
        &REQUEST_BYTES.to_ne_bytes(),
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &sequence_and_sender,
        &[AF_INET, IPPROTO_TCP, 0, 0],
        &any_state,
        &from_port.to_be_bytes(),
        &to_port.to_be_bytes(),
        &loopback,
        &loopback,
        &any_interface,
        &any_cookie,
    ];
    let mut kernel = Socket::new(Domain::from(AF_NETLINK), Type::DGRAM, Some(Protocol::from(NETLINK_SOCK_DIAG)))?;
    kernel.send(&request.concat())?;
    let mut reply = [0; 512];
    let length = kernel.read(&mut reply)?;
    match reply[..length].get(INODE_AT..).and_then(<[u8]>::first_chunk) {
        Some(&inode) if reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes() => Ok(u32::from_ne_bytes(inode)),
        _ => Err(io::ErrorKind::NotFound.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_connection_belongs_to_the_process_that_made_it() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let inode = inode(stream.local_addr().unwrap().port(), stream.peer_addr().unwrap().port()).unwrap();
        assert!(holds(std::process::id(), inode));
        assert!(!holds(std::os::unix::process::parent_id(), inode));
    }
}
