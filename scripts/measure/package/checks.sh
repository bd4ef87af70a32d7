# Runs as root in the guest, at each boot. Each check is a function that stops at its first failure.
CONFIG=/etc/qshield/qshield.toml
LOG=/var/log/qshield/access.log
# An address that the guest gets late, and one in a network namespace inside it.
LATE=198.51.100.10
INTERCEPTED=192.0.2.20

check() {
    (set -ex; "$1") >/tmp/check.log 2>&1
    if [[ $? = 0 ]]; then
        echo "ok      ${1//_/ }"
    else
        echo "FAILED  ${1//_/ }"
        tail -n 8 /tmp/check.log | sed 's/^/          /'
    fi
}

eventually() {
    local deadline=$((SECONDS + 30))
    until "$@"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.2
    done
}

fails() { ! "$@"; }
as() { runuser -u "$1" -- "${@:2}"; }
show() { systemctl show --value --property "$2" "$1"; }
has() { [[ $(show "$1" "$2") = "$3" ]]; }
gets_page() { [[ $(as alice curl -sS --max-time 5 "$@") = hello ]]; }
has_sockets() { [[ $(ss -Htn "$@") ]]; }
control() { as qshield-control qshield --home /var/lib/qshield-control control "$@"; }

override() {
    printf '%s\n' "${@:2}" | install -Dm644 /dev/stdin "/etc/systemd/system/$1.d/override.conf"
    systemctl daemon-reload
}

configure() {
    printf '%s\n' "shutdown_timeout = '1s'" "access_log = '$LOG'" \
        '[[serve]]' 'listen = 8443' 'to = 8080' "$@" >$CONFIG.new
    mv $CONFIG.new $CONFIG
}

start_web_server() {
    echo hello | install -Dm644 /dev/stdin /srv/index.html
    systemd-run --quiet --uid www-data busybox httpd -f -p 8080 -h /srv
    eventually gets_page 127.0.0.1:8080
}

# A sidecar leaves its own host's addresses alone.
start_remote_web_server() {
    ip netns add remote
    ip link add near type veth peer name far netns remote
    ip address add 192.0.2.1/24 dev near
    ip link set near up
    ip -n remote address add $INTERCEPTED/24 dev far
    ip -n remote link set far up
    systemd-run --quiet ip netns exec remote busybox httpd -f -p 8080 -h /srv
    eventually has_sockets -N remote -l 'sport = 8080'
}

installing_starts_nothing() {
    useradd --create-home alice
    start_web_server
    apt-get install -y /mnt/qshield.deb
    has qshield ActiveState inactive
    has qshield-control ActiveState inactive
}

the_units_are_valid() {
    [[ -z $(systemd-analyze verify --man=no /lib/systemd/system/qshield* 2>&1) ]]
}

an_ordinary_user_protects_a_service() {
    systemd-run --uid alice --unit own-server qshield serve --listen 7000 --to 8080
    eventually has_sockets -l 'sport = 7000'
    systemd-run --uid alice --unit own-client qshield connect --listen 7001 --to localhost:7000
    eventually gets_page 127.0.0.1:7001
    eventually sh -c 'journalctl -u own-server | grep -q "\"group\":\"X25519MLKEM768\""'
    # Debian 12's curl has no post-quantum key exchange.
    fails gets_page --insecure https://localhost:7000
    systemctl stop own-client own-server
}

the_unit_protects_a_service_without_root() {
    configure
    systemctl enable --now qshield
    [[ $(stat -c %U "/proc/$(show qshield MainPID)/") = qshield ]]
    install -m644 /var/lib/qshield/local-ca/ca.crt /srv
    systemd-run --uid alice qshield connect --listen 9000 --to localhost:8443 --ca /srv/ca.crt
    eventually gets_page 127.0.0.1:9000
    eventually grep X25519MLKEM768 $LOG
}

reload_needs_no_other_package() {
    [[ ! -e /bin/kill ]]
    systemctl reload qshield
    eventually sh -c 'journalctl -u qshield | grep -q " reloaded$"'
}

reload_fails_on_a_bad_file_and_the_gateway_carries_on() {
    # With a /bin/kill, only the file can be the cause.
    ln -s busybox /bin/kill
    trap 'rm /bin/kill; configure' EXIT
    pid=$(show qshield MainPID)
    configure 'polcy = "hybrid"'
    fails systemctl reload qshield
    has qshield MainPID "$pid"
    gets_page 127.0.0.1:9000
    configure
    systemctl reload qshield
}

only_the_group_can_use_a_unix_listener() {
    configure '[[connect]]' 'listen = "unix:/run/qshield/web.sock"' 'to = "localhost:8443"'
    eventually test -S /run/qshield/web.sock
    fails gets_page --unix-socket /run/qshield/web.sock localhost
    usermod --append --groups qshield alice
    gets_page --unix-socket /run/qshield/web.sock localhost
    fails as alice ls /var/lib/qshield
    fails as alice ls /var/log/qshield
}

the_socket_unit_keeps_a_unix_listener_for_the_group() {
    trap 'systemctl stop qshield qshield.socket; systemctl revert qshield.socket; systemctl start qshield' EXIT
    override qshield.socket '[Socket]' 'ListenStream=/run/qshield/web.sock'
    systemctl stop qshield
    systemctl start qshield.socket qshield
    fails as nobody curl -sS --max-time 5 --unix-socket /run/qshield/web.sock localhost
    systemctl stop qshield
    gets_page --unix-socket /run/qshield/web.sock localhost
}

# Half a request, which holds a connection open through the gateway.
open_connection() {
    exec 3<>/dev/tcp/127.0.0.1/9000
    printf 'GET / HTTP/1.0\r\n' >&3
    eventually has_sockets state established 'dport = 8080'
}

finish_connection() {
    printf '\r\n' >&3
    [[ $(timeout 10 cat <&3) = *hello ]]
    exec 3<&-
}

logrotate_moves_the_log_under_an_open_connection() {
    open_connection
    logrotate --force /etc/logrotate.d/qshield
    eventually test -e $LOG
    finish_connection
    eventually grep X25519MLKEM768 $LOG
    logrotate --force /etc/logrotate.d/qshield
    zgrep X25519MLKEM768 $LOG.2.gz
}

the_control_plane_runs_as_its_own_user() {
    echo 'OPTIONS=--listen 127.0.0.1:7444' >>/etc/qshield/control.env
    systemctl enable --now qshield-control
    has_sockets -l 'sport = 7444'
    control nodes
    fails as qshield ls /var/lib/qshield-control
    fails as qshield cat /etc/qshield/control.env
}

an_upgrade_keeps_an_open_connection() {
    gateway=$(show qshield MainPID)
    open_connection
    apt-get install -y --reinstall /mnt/qshield.deb
    fails has qshield MainPID "$gateway"
    [[ /proc/$(show qshield MainPID)/exe -ef /usr/bin/qshield ]]
    gets_page 127.0.0.1:9000
    finish_connection
    eventually test ! -e "/proc/$gateway"
    has qshield ActiveState active
}

the_upgrade_restarted_the_control_plane() {
    eventually has qshield-control ActiveState active
    [[ /proc/$(show qshield-control MainPID)/exe -ef /usr/bin/qshield ]]
    eventually control nodes
}

systemd_restarts_an_upgraded_gateway_that_dies() {
    kill -KILL "$(show qshield MainPID)"
    eventually has qshield NRestarts 1
    eventually gets_page 127.0.0.1:9000
}

a_node_joins_and_reloads() {
    control invite --name web >/tmp/invite
    install -o qshield -m600 /tmp/invite /etc/qshield
    override qshield.service '[Service]' 'Environment="OPTIONS=--join-file /etc/qshield/invite"'
    systemctl stop qshield
    configure 'allow = "app"'
    timeout 60 systemctl start qshield
    control nodes | grep web
    systemctl reload qshield
}

a_sidecar_starts() {
    systemctl stop qshield
    systemctl reset-failed
    rm -r /var/lib/qshield
    ip address add $LATE dev lo
    start_remote_web_server
    eventually gets_page $INTERCEPTED:8080
    cd /etc/qshield
    qshield --home /tmp/home ca init --dir /tmp/ca
    qshield --home /tmp/home ca issue --dir /tmp/ca --name app --usage client --out app
    cp /tmp/ca/root.crt .
    chown qshield app.key app.crt root.crt
    configure '[[serve]]' "listen = '$LATE:8443'" \
        '[intercept]' 'ca = "root.crt"' 'cert = "app.crt"' 'key = "app.key"' \
        '[[intercept.outbound]]' "address = '$INTERCEPTED:8080'" 'node = "db"'
    override qshield.service '[Service]' {AmbientCapabilities,CapabilityBoundingSet}=CAP_NET_ADMIN
    systemctl start qshield
    fails gets_page $INTERCEPTED:8080
    systemctl reload qshield
    systemctl enable qshield-intercept
}

the_rules_are_in_place_before_the_sidecar() {
    start_remote_web_server
    has qshield-intercept ActiveState active
    fails has qshield ActiveState active
    fails gets_page $INTERCEPTED:8080
}

the_gateway_waits_for_a_late_address() {
    # By default, systemd gives up after five starts.
    has_tried_often() { has qshield ActiveState failed || (($(show qshield NRestarts) > 6)); }
    eventually has_tried_often
    ip address add $LATE dev lo
    eventually has qshield ActiveState active
    has_sockets -l "src $LATE:8443"
}

the_control_plane_keeps_its_fleet_over_a_reboot() {
    eventually control nodes
    control nodes | grep web
}

the_socket_unit_opens_before_its_address_exists() {
    systemctl stop qshield
    ip address flush to $LATE
    override qshield.socket '[Socket]' "ListenStream=$LATE:8443"
    systemctl start qshield.socket qshield
}

removal_is_refused_while_firewall_rules_are_installed() {
    fails apt-get remove -y qshield >/tmp/removal 2>&1
    grep 'qshield intercept remove' /tmp/removal
    has qshield ActiveState active
    fails gets_page $INTERCEPTED:8080
}

a_purge_stops_everything_and_keeps_the_keys() {
    systemctl stop qshield && qshield intercept remove
    apt-get purge -y qshield
    gets_page $INTERCEPTED:8080
    [[ -z $(systemctl list-units --no-legend --state active 'qshield*') ]]
    [[ -z $(find /etc/systemd -type l -name 'qshield*') ]]
    [[ -d /var/lib/qshield/local-ca && -d /var/lib/qshield-control/control/keys ]]
}

if [[ $(</mnt/boot) = first ]]; then
    check installing_starts_nothing
    check the_units_are_valid
    check an_ordinary_user_protects_a_service
    check the_unit_protects_a_service_without_root
    check reload_needs_no_other_package
    check reload_fails_on_a_bad_file_and_the_gateway_carries_on
    check only_the_group_can_use_a_unix_listener
    check the_socket_unit_keeps_a_unix_listener_for_the_group
    check logrotate_moves_the_log_under_an_open_connection
    check the_control_plane_runs_as_its_own_user
    check an_upgrade_keeps_an_open_connection
    check the_upgrade_restarted_the_control_plane
    check systemd_restarts_an_upgraded_gateway_that_dies
    check a_node_joins_and_reloads
    check a_sidecar_starts
else
    check the_rules_are_in_place_before_the_sidecar
    check the_gateway_waits_for_a_late_address
    check the_control_plane_keeps_its_fleet_over_a_reboot
    check the_socket_unit_opens_before_its_address_exists
    check removal_is_refused_while_firewall_rules_are_installed
    check a_purge_stops_everything_and_keeps_the_keys
    echo finished
fi
