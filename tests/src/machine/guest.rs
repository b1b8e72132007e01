//! How commands get into a VM: one TCP connection each, with length-prefixed fields.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    os::unix::process::ExitStatusExt,
    process::{ExitStatus, Output},
    time::Duration,
};

use crate::process;

const PORT: u16 = 7700;

/// Runs the commands of anyone who connects to `address`, which only the testbed's bridge reaches.
pub fn serve(address: Ipv4Addr) -> io::Result<()> {
    for stream in TcpListener::bind((address, PORT))?.incoming() {
        let mut stream = stream?;
        std::thread::spawn(move || {
            let arguments: Vec<String> = serde_json::from_slice(&receive(&mut stream)?)?;
            let input = receive(&mut stream)?;
            let (program, arguments) = arguments.split_first().ok_or(io::ErrorKind::InvalidInput)?;
            let output = process::feed(process::bounded(program).args(arguments).env("HOME", "/root"), &input)?;
            send(&mut stream, &[output.status.into_raw().to_string().as_bytes(), &output.stdout, &output.stderr])
        });
    }
    Ok(())
}

pub(super) fn execute(address: Ipv4Addr, arguments: &[&str], input: &[u8]) -> io::Result<Output> {
    let mut stream = TcpStream::connect_timeout(&(address, PORT).into(), Duration::from_secs(10))?;
    // A guest that reboots says nothing of its open connections; a probe makes it reset them.
    use nix::sys::socket::{setsockopt, sockopt};
    setsockopt(&stream, sockopt::KeepAlive, &true)?;
    setsockopt(&stream, sockopt::TcpKeepIdle, &2)?;
    setsockopt(&stream, sockopt::TcpKeepInterval, &3)?;
    stream.set_read_timeout(Some(Duration::from_secs(620)))?;
    stream.set_write_timeout(Some(Duration::from_secs(120)))?;
    send(&mut stream, &[&serde_json::to_vec(arguments)?, input])?;
    let status = ExitStatus::from_raw(serde_json::from_slice(&receive(&mut stream)?)?);
    Ok(Output { status, stdout: receive(&mut stream)?, stderr: receive(&mut stream)? })
}

fn send(stream: &mut TcpStream, fields: &[&[u8]]) -> io::Result<()> {
    stream.set_nodelay(true)?;
    fields.iter().try_for_each(|field| {
        stream.write_all(&field.len().to_be_bytes())?;
        stream.write_all(field)
    })
}

fn receive(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; size_of::<usize>()];
    stream.read_exact(&mut length)?;
    let mut field = vec![0; usize::from_be_bytes(length)];
    stream.read_exact(&mut field)?;
    Ok(field)
}
