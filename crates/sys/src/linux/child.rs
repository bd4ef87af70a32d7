use std::os::unix::process::CommandExt;
use std::process::Command;

use super::call::check;

/// The child gets SIGTERM when the thread that starts it ends, even by `kill -9`.
pub fn end_with_this_thread(command: &mut Command) -> &mut Command {
    let parent = std::process::id().cast_signed();
    let ask = move || {
        // SAFETY: neither call takes a pointer.
        unsafe {
            check(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM as libc::c_ulong))?;
            // If the parent has already gone, no signal will come.
            if libc::getppid() == parent {
                Ok(())
            } else {
                Err(std::io::ErrorKind::NotFound.into())
            }
        }
    };
    // SAFETY: between fork and exec it makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(ask) }
}
