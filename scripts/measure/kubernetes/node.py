"""A node for the cluster: a QEMU guest that runs containerd, a kubelet and kube-proxy."""

import json
import shutil
import tarfile
from pathlib import Path

from common import BenchmarkError
from common.processes import Command, output_of

from .cluster import BRIDGE, HOST, SERVICE_NETWORK, Cluster, apply, kubectl, succeeds, wait_until

NODE = "192.0.2.2"
POD_NETWORK = "10.244.0.0/24"
PACKAGES = (
    "kmod,linux-image-cloud-amd64,initramfs-tools,containerd,runc,containernetworking-plugins,"
    "iptables,nftables,iproute2,busybox-static,ca-certificates,tcpdump"
)
# The kernel has NVMe built in, so it needs no initramfs, which takes long to emulate.
KERNEL_ARGUMENTS = (
    "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet mitigations=off panic=-1 init=/bin/sh -- -c "
    '"mount -t devtmpfs dev /dev; modprobe virtio_blk; mount -r /dev/vda /mnt; exec /mnt/node-init"'
)
BUILD_SECONDS = 1800
BOOT_SECONDS = 900

KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "clusterDNS": [HOST],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    # Less upkeep, which would take much of an emulated CPU.
    "localStorageCapacityIsolation": False,
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "nodeStatusUpdateFrequency": "30s",
    "runtimeRequestTimeout": "10m",
    "imageGCHighThresholdPercent": 100,
    # Only this run can reach it.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
}
# As in a kind cluster, each pod has a route of its own, so the node sees all that pods send.
CNI = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "ptp",
    "ipam": {"type": "host-local", "subnet": POD_NETWORK, "routes": [{"dst": "0.0.0.0/0"}]},
}
CONTAINERD = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/busybox:1.37"
cni.bin_dir = "/usr/lib/cni"
"""
DNS = """cluster.local {{
    bind {host}
    kubernetes cluster.local {{
        kubeconfig {kubeconfig} test
    }}
}}
"""


def base_system(peers: Path) -> Path:
    """Debian 13 for the guest. It takes minutes to make, so it is kept with the peers."""
    folder = peers / "kubernetes-node"
    if not (folder / "disk.img").exists():
        shutil.rmtree(folder, ignore_errors=True)
        root = folder / "root"
        root.mkdir(parents=True)
        bootstrap: Command = ["debootstrap", "--variant=minbase", f"--include={PACKAGES}"]
        output_of([*bootstrap, "trixie", root], timeout=BUILD_SECONDS)
        shutil.rmtree(root / "var/cache/apt/archives")
        for name in ("vmlinuz", "usr/bin/busybox"):
            shutil.copy(root / name, folder)
        output_of(["mkfs.ext4", "-q", "-d", root, folder / "draft", "4G"], timeout=BUILD_SECONDS)
        (folder / "draft").rename(folder / "disk.img")
        shutil.rmtree(root)
    return folder


def start(cluster: Cluster, base: Path, image: Path) -> None:
    """Returns once the node is Ready. It writes node.log and pods.pcap among the cluster's logs."""
    # An emulated node can be slow to report.
    cluster.start_controllers("--node-monitor-grace-period=10m")
    cluster.start_component("kube-scheduler")
    dns = cluster.folder / "Corefile"
    dns.write_text(DNS.format(host=HOST, kubeconfig=cluster.kubeconfig))
    cluster.start("coredns", ["coredns", "-conf", dns])
    for setup in (
        "tuntap add tap0 mode tap",
        f"link set tap0 master {BRIDGE} up",
        f"route add {POD_NETWORK} via {NODE}",
        f"route add {SERVICE_NETWORK} via {NODE}",
    ):
        output_of(["ip", *setup.split()])

    command: list[str | Path] = ["qemu-system-x86_64", "-append", KERNEL_ARGUMENTS]
    for option in (
        # Emulated, so that it runs inside a virtual machine. Its clock counts a nanosecond for each
        # instruction, or emulation and a busy host would make probes and handshakes time out.
        "-accel tcg -icount shift=0 -cpu Nehalem -m 4096 -nodefaults -display none -no-reboot",
        "-netdev tap,id=net,ifname=tap0,script=no,downscript=no",
        "-device virtio-net-pci,netdev=net,romfile= -device virtio-rng-pci -device virtio-serial",
    ):
        command += option.split()
    command += ["-kernel", base / "vmlinuz"]
    command += ["-serial", f"file:{cluster.logs / 'console.log'}"]
    for name, disk in {"root": base / "disk.img", "run": run_disk(cluster, base, image)}.items():
        command += ["-drive", f"id={name},file={disk},format=raw,if=none,snapshot=on"]
    command += ["-device", "nvme,serial=root,drive=root", "-device", "virtio-blk-pci,drive=run"]
    for name in ("node.log", "pods.pcap"):
        command += ["-chardev", f"file,id={name},path={cluster.logs / name}"]
        command += ["-device", f"virtserialport,chardev={name},name={name}"]
    qemu = cluster.start("qemu", command)

    def has_registered() -> bool:
        if qemu.popen.poll() is not None:
            raise BenchmarkError(f"the node didn't boot: {qemu.describe()}\n")
        return succeeds("kubectl get node node-1")

    wait_until("the node registers", has_registered, BOOT_SECONDS, pause=3)
    kubectl(f"wait --for=condition=Ready node/node-1 --timeout={BOOT_SECONDS}s", BOOT_SECONDS)
    add_volume()


def run_disk(cluster: Cluster, base: Path, image: Path) -> Path:
    files = cluster.folder / "node"
    (files / "images").mkdir(parents=True)
    programs = [Path(shutil.which(name) or name) for name in ("kubelet", "kube-proxy")]
    for file in (*programs, Path(__file__).with_name("node-init"), cluster.kubeconfig, cluster.ca):
        shutil.copy(file, files)
    (files / "kubelet.json").write_text(json.dumps(KUBELET))
    (files / "cni.conf").write_text(json.dumps(CNI))
    (files / "containerd.toml").write_text(CONTAINERD)
    shutil.copy(image, files / "images")
    busybox_image(base / "busybox", cluster.folder / "busybox", files / "images/busybox.tar")
    output_of(["mkfs.ext4", "-q", "-d", files, disk := cluster.folder / "run.img", "512M"])
    shutil.rmtree(files)
    return disk


def busybox_image(busybox: Path, work: Path, archive: Path) -> None:
    """Debian's BusyBox, under the name that the guide pulls. It is each pod's sandbox too."""
    (work / "root/bin").mkdir(parents=True)
    (work / "root/tmp").mkdir()
    shutil.copy(busybox, work / "root/bin")
    for name in set(output_of([busybox, "--list"]).split()) - {"busybox"}:
        (work / "root/bin" / name).symlink_to("busybox")
    with tarfile.open(work / "layer.tar", "w") as layer:
        layer.add(work / "root", ".")
    digest = output_of(["sha256sum", work / "layer.tar"]).split()[0]
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Cmd": ["sleep", "inf"], "Env": ["PATH=/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    (work / "config.json").write_text(json.dumps(config))
    manifest = {"Config": "config.json", "RepoTags": ["busybox:1.37"], "Layers": ["layer.tar"]}
    (work / "manifest.json").write_text(json.dumps([manifest]))
    output_of(["tar", "-C", work, "-cf", archive, "manifest.json", "config.json", "layer.tar"])


def add_volume() -> None:
    """Stands in for a default storage class."""
    on_node = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["node-1"]}
    spec = {
        "capacity": {"storage": "2Gi"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": "/srv/volume"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
    }
    apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "a"}, "spec": spec})
