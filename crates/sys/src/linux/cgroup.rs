//! A cgroup of this process's own, so that a BPF program attached to it touches no other.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

const PREFIX: &str = "qshield-window-";

/// Made inside the present one, whose limits go on applying. Dropping it moves the process back,
/// and removes it if no other process is in it.
pub(super) struct Cgroup {
    parent: PathBuf,
    own: PathBuf,
}

impl Cgroup {
    pub(super) fn join_new() -> io::Result<Self> {
        let parent = own_path()?;
        // Without it, another gateway could clear ours away before we had joined it. Any user can
        // hold this lock, so it isn't waited for long.
        let turn = File::open(&parent)?;
        if (0..100)
            .any(|_| turn.try_lock().inspect_err(|_| sleep(Duration::from_millis(10))).is_ok())
        {
            clear_abandoned(&parent)?;
        }
        let cgroup = Self { own: parent.join(format!("{PREFIX}{}", std::process::id())), parent };
        fs::create_dir(&cgroup.own)?;
        join(&cgroup.own).map(|()| cgroup)
    }

    /// The one that a parent process made, if this process was born in one.
    pub(super) fn inherited() -> Option<Self> {
        let own = own_path().ok()?;
        let is_ours = own.file_name()?.to_string_lossy().starts_with(PREFIX);
        let parent = own.parent()?.to_owned();
        is_ours.then(|| Self { parent, own })
    }

    pub(super) fn open(&self) -> io::Result<File> {
        File::open(&self.own)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = join(&self.parent).and_then(|()| fs::remove_dir(&self.own));
    }
}

fn own_path() -> io::Result<PathBuf> {
    let mounts = fs::read_to_string("/proc/self/mountinfo")?;
    present(&mounts, &fs::read_to_string("/proc/self/cgroup")?)
        .ok_or_else(|| io::Error::new(ErrorKind::Unsupported, "cgroup v2 isn't mounted"))
}

/// Those that a killed process left. One that is in use can't be removed.
fn clear_abandoned(parent: &Path) -> io::Result<()> {
    for entry in fs::read_dir(parent)?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(PREFIX) {
            let _ = fs::remove_dir(entry.path());
        }
    }
    Ok(())
}

fn join(cgroup: &Path) -> io::Result<()> {
    fs::write(cgroup.join("cgroup.procs"), "0")
}

/// Version 2 isn't always mounted at the top, and a container may see only a part of it.
pub(super) fn present(mounts: &str, cgroups: &str) -> Option<PathBuf> {
    let own = cgroups.lines().find_map(|line| line.strip_prefix("0::"))?;
    folder_of(Path::new(own), mounts.lines().filter(|line| line.contains(" - cgroup2 ")))
}

/// As [`present`], in version 1's hierarchy for one controller.
pub(super) fn with_controller(name: &str, mounts: &str, cgroups: &str) -> Option<PathBuf> {
    let lists = |names: &str| names.split(',').any(|one| one == name);
    let mut entries = cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let (_, own) = entries.find(|(names, _)| lists(names))?;
    let is_its = |line: &&str| line.contains(" - cgroup ") && line.rsplit(' ').take(1).any(lists);
    folder_of(Path::new(own), mounts.lines().filter(is_its))
}

fn folder_of<'a>(own: &Path, mut mounts: impl Iterator<Item = &'a str>) -> Option<PathBuf> {
    mounts.find_map(|line| {
        let mut fields = line.split(' ').skip(3);
        let (root, mount_point) = (fields.next()?, fields.next()?);
        Some(Path::new(mount_point).join(own.strip_prefix(root).ok()?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_present_cgroup_is_found_wherever_it_is_mounted() {
        let mount = |root, at| {
            format!("1 0 0:1 / /sys rw - sysfs sysfs rw\n2 1 0:2 {root} {at} rw - cgroup2 none rw")
        };
        let found = |mounts: String| present(&mounts, "1:cpu:/other\n0::/system/api\n");
        assert_eq!(
            found(mount("/", "/sys/fs/cgroup/unified")),
            Some("/sys/fs/cgroup/unified/system/api".into())
        );
        assert_eq!(found(mount("/system", "/sys/fs/cgroup")), Some("/sys/fs/cgroup/api".into()));
        assert_eq!((found(mount("/user", "/sys/fs/cgroup")), found(String::new())), (None, None));
    }
}
