//! How much memory this process may use before the kernel kills it.

use std::fs;
use std::path::{Path, PathBuf};

use super::cgroup;

pub struct MemoryLimit {
    pub bytes: u64,
    /// Present under a limit of cgroup v2, which counts socket buffers too.
    stat_file: Option<PathBuf>,
}

impl MemoryLimit {
    /// The lowest limit of its cgroup and those above it, or else the host's memory.
    pub fn of_this_process() -> Self {
        let (mounts, cgroups) = (read("/proc/self/mountinfo"), read("/proc/self/cgroup"));
        Self::find(&mounts, &cgroups, &read("/proc/meminfo"))
    }

    fn find(mounts: &str, cgroups: &str, meminfo: &str) -> Self {
        let host = field(meminfo, "MemTotal:").map_or(u64::MAX, |kib| kib << 10);
        let v1 = cgroup::with_controller("memory", mounts, cgroups)
            .and_then(|own| lowest(&own, &["memory.limit_in_bytes"]))
            .map(|bytes| Self { bytes, stat_file: None });
        let v2 = cgroup::present(mounts, cgroups).and_then(|own| {
            let bytes = lowest(&own, &["memory.max", "memory.high"])?;
            let mut files = own.ancestors().map(|folder| folder.join("memory.stat"));
            Some(Self { bytes, stat_file: files.find(|file| file.exists()) })
        });
        let limit = v2.or(v1).filter(|limit| limit.bytes < host);
        limit.unwrap_or(Self { bytes: host, stat_file: None })
    }

    /// The kernel's socket buffers, where they count toward the limit.
    pub fn socket_bytes(&self) -> u64 {
        self.stat_file.as_ref().and_then(|file| field(&read(file), "sock ")).unwrap_or(0)
    }
}

fn lowest(cgroup: &Path, files: &[&str]) -> Option<u64> {
    let all = cgroup.ancestors().flat_map(|folder| files.iter().map(|file| folder.join(file)));
    all.filter_map(|file| read(file).trim().parse().ok()).min()
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_the_process_counts_in_either_version() {
        let top = std::env::temp_dir().join(format!("qshield-cgroups-{}", std::process::id()));
        for (file, text) in [
            ("v1/memory.limit_in_bytes", "9223372036854771712\n"),
            ("v1/pod/memory.limit_in_bytes", "3000\n"),
            ("v1/pod/app/memory.limit_in_bytes", "5000\n"),
            ("v2/pod/memory.max", "2000\n"),
            ("v2/pod/app/memory.max", "max\n"),
            ("v2/pod/app/memory.stat", "anon 1\nsock_throttled 2\nsock 700\n"),
            ("v2/free/memory.max", "max\n"),
        ] {
            fs::create_dir_all(top.join(file).parent().unwrap()).unwrap();
            fs::write(top.join(file), text).unwrap();
        }
        let mounts = format!(
            "1 0 0:1 / /cpu rw - cgroup cgroup rw,cpu\n\
             2 0 0:2 / {0}/v1 rw - cgroup cgroup rw,memory\n3 0 0:3 / {0}/v2 rw - cgroup2 none rw",
            top.display()
        );
        let found = ["4:memory:/pod/app\n0::/", "0::/pod/app", "4:memory:/\n0::/free"].map(|own| {
            let limit = MemoryLimit::find(&mounts, own, "MemTotal:    8 kB\n");
            (limit.bytes, limit.socket_bytes())
        });
        fs::remove_dir_all(top).unwrap();
        assert_eq!(found, [(3000, 0), (2000, 700), (8192, 0)]);
    }
}
