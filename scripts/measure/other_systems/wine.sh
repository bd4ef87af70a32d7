#!/usr/bin/env bash
# Runs checks.py under Wine, in namespaces that main.py made.
set -euo pipefail
guest=$1 repository=$2 python=$3 work=$4

ip link set lo up
mkdir -p "$guest"/mnt/{source,python,work}
mount --bind -o ro "$repository" "$guest/mnt/source"
mount --bind -o ro "$python" "$guest/mnt/python"
mount --bind "$work" "$guest/mnt/work"
mount --rbind /dev "$guest/dev"
mount -t proc proc "$guest/proc"
mount -t tmpfs tmpfs "$guest/tmp"

# Without the overrides, Wine offers to download Mono and Gecko.
wine() {
    chroot "$guest" env -i -C /mnt/work HOME=/root LANG=C.UTF-8 PATH=/usr/bin XDG_RUNTIME_DIR=/tmp WINEDEBUG=-all \
        WINEDLLOVERRIDES=mscoree,mshtml= 'WINEPATH=Z:\mnt\python\Library\bin' \
        'PYTHONPATH=Z:\mnt\work\package' /usr/lib/wine/wine64 "$@" </dev/null
}
# Its server saves the registry as it ends.
trap 'chroot "$guest" env -i HOME=/root /usr/lib/wine/wineserver64 --wait' EXIT

# A new file is for everyone until qshield sets its ACL, which Wine keeps as its mode. Unlike Windows,
# Wine always adds the folder's entries to that. So the checks need a private folder, and a shared one
# stands in for a drive that can't keep a file private.
umask 022
mkdir -m 700 "$work/windows"
mkdir -m 755 "$work/shared"
wine /mnt/python/python.exe /mnt/source/scripts/measure/other_systems/checks.py qshield.exe windows linux
# Wine gives the owner's rights to the group too.
[[ $(stat -c %a "$work/windows/sign.key") == ??0 && $(stat -c %a "$work/windows/sign.pub") == 644 ]]
refusal=$(! wine qshield.exe key generate --out shared/key 2>&1)
[[ $refusal == *"can't keep it from other users"* && ! -e $work/shared/key ]]
echo "win32: a key that wouldn't be private is refused: passed"
