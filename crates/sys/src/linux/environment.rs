use std::io;

/// Sets environment variables. That is unsound beside another thread, so it fails if there is one.
pub fn set_environment(variables: &[(&str, &str)]) -> io::Result<()> {
    if std::fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("can't change the environment once a thread has started"));
    }
    for (name, value) in variables {
        // SAFETY: this is the only thread, so nothing else reads the environment.
        unsafe { std::env::set_var(name, value) };
    }
    Ok(())
}
