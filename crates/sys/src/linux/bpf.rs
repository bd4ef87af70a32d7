//! The program that lets a socket ask for a larger first window. Linux has the option only inside
//! BPF, so this hook on `setsockopt` passes it on. It is short enough to need no compiler.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use libc::c_int;

pub(super) const TCP_BPF_IW: c_int = 1001;
/// A flight is at most 64 KiB, which this covers at the least MSS.
pub(super) const MAX_WINDOW: u32 = 128;

const PROGRAM_LOAD: c_int = 5;
const LINK_CREATE: c_int = 28;
const TYPE_CGROUP_SOCKOPT: u32 = 25;
const ATTACH_CGROUP_SETSOCKOPT: u32 = 22;
const HELPER_SETSOCKOPT: i32 = 49;

// The offsets in `struct bpf_sockopt`.
const SOCKET: i16 = 0;
const VALUE: i16 = 8;
const VALUE_END: i16 = 16;
const LEVEL: i16 = 24;
const NAME: i16 = 28;
const LENGTH: i16 = 32;

// The opcodes.
const MOVE: u8 = 0xbf;
const SET: u8 = 0xb7;
const ADD: u8 = 0x07;
const LOAD_32: u8 = 0x61;
const LOAD_64: u8 = 0x79;
const STORE_32: u8 = 0x63;
const JUMP_UNLESS_EQUAL: u8 = 0x55;
const JUMP_IF_OVER: u8 = 0x25;
const JUMP_IF_OVER_REGISTER: u8 = 0x2d;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

/// An opcode, its target and source registers, an offset, and a constant.
#[repr(C)]
struct Instruction(u8, u8, i16, i32);

/// The start of `union bpf_attr` for loading. The kernel takes the rest as zero.
#[derive(Default)]
#[repr(C)]
struct Load {
    kind: u32,
    count: u32,
    instructions: u64,
    licence: u64,
    log_version_flags_name_and_interface: [u32; 11],
    attach_type: u32,
}

const fn step(opcode: u8, target: u8, source: u8, offset: i16, constant: i32) -> Instruction {
    let registers =
        if cfg!(target_endian = "little") { source << 4 | target } else { target << 4 | source };
    Instruction(opcode, registers, offset, constant)
}

/// A jump's offset is the number of steps that it passes over.
static PROGRAM: [Instruction; 28] = [
    step(MOVE, 6, 1, 0, 0),
    // Any other option goes to the kernel as it came, which a length of zero asks for.
    step(SET, 7, 0, 0, 0),
    step(LOAD_32, 2, 6, LEVEL, 0),
    step(JUMP_UNLESS_EQUAL, 2, 0, 19, libc::IPPROTO_TCP),
    step(LOAD_32, 2, 6, NAME, 0),
    step(JUMP_UNLESS_EQUAL, 2, 0, 17, TCP_BPF_IW),
    // The window must be four bytes, and within the cap.
    step(LOAD_64, 2, 6, VALUE, 0),
    step(LOAD_64, 3, 6, VALUE_END, 0),
    step(MOVE, 4, 2, 0, 0),
    step(ADD, 4, 0, 0, 4),
    step(JUMP_IF_OVER_REGISTER, 4, 3, 15, 0),
    step(LOAD_32, 2, 2, 0, 0),
    step(JUMP_IF_OVER, 2, 0, 13, MAX_WINDOW as i32),
    step(STORE_32, 10, 2, -4, 0),
    step(LOAD_64, 1, 6, SOCKET, 0),
    step(SET, 2, 0, 0, libc::IPPROTO_TCP),
    step(SET, 3, 0, 0, TCP_BPF_IW),
    step(MOVE, 4, 10, 0, 0),
    step(ADD, 4, 0, 0, -4),
    step(SET, 5, 0, 0, 4),
    step(CALL, 0, 0, 0, HELPER_SETSOCKOPT),
    step(JUMP_UNLESS_EQUAL, 0, 0, 4, 0),
    // A length of -1 tells the kernel that it is done.
    step(SET, 7, 0, 0, -1),
    step(STORE_32, 6, 7, LENGTH, 0),
    step(SET, 0, 0, 0, 1),
    step(EXIT, 0, 0, 0, 0),
    // Refuse.
    step(SET, 0, 0, 0, 0),
    step(EXIT, 0, 0, 0, 0),
];

pub(super) fn load() -> io::Result<OwnedFd> {
    let request = Load {
        kind: TYPE_CGROUP_SOCKOPT,
        count: PROGRAM.len() as u32,
        instructions: PROGRAM.as_ptr() as u64,
        licence: c"MIT".as_ptr() as u64,
        attach_type: ATTACH_CGROUP_SETSOCKOPT,
        ..Load::default()
    };
    // SAFETY: the request's pointers are to statics, of the lengths that it gives.
    unsafe { bpf(PROGRAM_LOAD, &request) }
}

/// The program stays for as long as the result is open, and so never outlives the process.
pub(super) fn attach(program: impl AsFd, cgroup: impl AsFd) -> io::Result<OwnedFd> {
    let [program, cgroup] = [program.as_fd(), cgroup.as_fd()].map(|fd| fd.as_raw_fd() as u32);
    // SAFETY: the request holds no pointer.
    unsafe { bpf(LINK_CREATE, &[program, cgroup, ATTACH_CGROUP_SETSOCKOPT, 0]) }
}

/// # Safety
/// `request` must be what `command` takes, and the command one that gives a descriptor.
unsafe fn bpf<T>(command: c_int, request: &T) -> io::Result<OwnedFd> {
    // SAFETY: the kernel reads no more than the size given.
    match unsafe {
        libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(request), size_of::<T>())
    } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and nothing else owns it.
        descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor as c_int) }),
    }
}
