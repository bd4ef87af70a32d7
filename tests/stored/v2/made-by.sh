#!/bin/bash
# How qshield 0.2.0 made the files in this folder. Never make them again with a later version.
#
# It ran as root in an empty folder, under `unshare --net`. PATH had that qshield, OpenSSL 3.6 and
# PostgreSQL 15.
set -eu
ip link set lo up
export LD_PRELOAD='/usr/$LIB/faketime/libfaketimeMT.so.1' FAKETIME_DONT_FAKE_MONOTONIC=1
export FAKETIME=$(($(date -d 2025-03-01T12:00:00Z +%s) - $(env -u LD_PRELOAD date +%s)))
work=$(mktemp -d)
chmod 755 "$work"
export QSHIELD_HOME=$work/home
trap 'kill $(jobs -p); wait; rm -r "$work"' EXIT

# start TEXT COMMAND...: runs a server, and waits until it has logged TEXT.
start() {
    log=$(mktemp -p "$work")
    "${@:2}" >"$log" 2>&1 &
    await "$1"
}
await() { timeout 60 sh -c 'until grep -q "$0" "$1"; do sleep 0.1; done' "$1" "$log" || ! cat "$log"; }
stop() { kill "$@" && { wait "$@" || true; }; }
sign() { openssl x509 -req -in "$1" -CA company.crt -CAkey "$work/company.key" -copy_extensions copy -days 3650; }

echo fixture >passphrase
echo kept >"$work/index.html"
openssl req -x509 -newkey ML-DSA-65 -noenc -keyout "$work/company.key" -out company.crt -subj /CN=Company -days 7300
start Serving python3 -u -m http.server --bind 127.0.0.1 --directory "$work" 8080

# An encrypted keyring, and a signature by a key that is no longer its primary.
qshield key rotate encrypted.ring --algorithm signing --passphrase-file passphrase
qshield sign -k encrypted.ring --passphrase-file passphrase -o company.crt.sig company.crt
qshield key rotate encrypted.ring --passphrase-file passphrase

# A CA under the company's root, with an encrypted key.
ca() { qshield ca "$@" --dir ca --issuing-passphrase-file passphrase; }
ca init --csr --name Payments
sign ca/issuing/1.csr >"$work/signed.crt"
ca import "$work/signed.crt" company.crt
for name in kept stolen; do ca issue --name $name.test --usage client --out $name; done
cp -a ca "$work/ca-before"
ca revoke --cert stolen.crt

# A downloaded CRL, and a revocation that it left out.
cp ca/crl.pem "$work/crl.pem"
start listening qshield serve --home crl-home --to 8080 --client-ca ca/issuing/1.crt --crl http://127.0.0.1:8080/crl.pem
sleep 2
qshield ca crl --dir "$work/ca-before" --issuing-passphrase-file passphrase
cp "$work/ca-before/crl.pem" "$work/crl.pem"
kill -HUP $!
until compgen -G 'crl-home/crls/*.dropped'; do sleep 0.1; done
stop $!
rm -r crl-home/local-ca

# Both ends of ACME.
ca acme add-key team --out team.key
start listening qshield ca acme serve --dir ca --issuing-passphrase-file passphrase --allow localhost --network 127.0.0.0/8 --tls-port 8443
server=$!
start 'got a certificate' qshield serve --home acme-home --to 8080 --name localhost --acme https://localhost:8555/directory \
    --acme-ca ca/acme/local-ca/ca.crt --acme-eab-kid team --acme-eab-key-file team.key
stop $! $server
ca list --format json >ca-list.json

# The ledger of a link's server. Its key manager has one key, of 32 bytes of 0x07.
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout "$work/kme.pem" -out "$work/kme.pem" -subj /CN=kme \
    -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE
start ready python3 -u -c '
import base64, http.server, json, ssl, sys
class Keys(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({"keys": [{"key_ID": "one", "key": base64.b64encode(bytes([7] * 32)).decode()}]}).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(sys.argv[1])
server = http.server.ThreadingHTTPServer(("127.0.0.1", 7451), Keys)
server.socket = tls.wrap_socket(server.socket, server_side=True)
print("ready")
server.serve_forever()' "$work/kme.pem"
link=(--link --qkd https://localhost:7451 --qkd-ca "$work/kme.pem" --qkd-cert "$work/kme.pem")
start listening qshield serve --home qkd-home --to 8080 --client-ca company.crt "${link[@]}"
server=$!
start listening qshield connect --listen 9080 --to localhost:8443 --ca qkd-home/local-ca/ca.crt --cert kept.crt --key kept.key "${link[@]}"
curl -fsS http://127.0.0.1:9080/
stop $! $server
rm -r qkd-home/local-ca

# Scans, and a calibration.
mkdir scans "$work/app"
cp "$work/company.key" "$work/kme.pem" /usr/bin/curl "$work/app"
printf 'from cryptography.hazmat.primitives.asymmetric import rsa\nrsa.generate_private_key(65537, 2048)\n' >"$work/app/keys.py"
echo 'ssl_ecdh_curve prime256v1;' >"$work/app/nginx.conf"
(cd "$work" && tar czf app.tar.gz app && qshield scan files app.tar.gz --name app --format json) >scans/files.json
qshield scan hosts 127.0.0.1:8080,8081 --scanner fixture --out scans/hosts.json
env -u LD_PRELOAD qshield bench calibrate --algorithm X25519,ECDSA-P256 -o calibration.toml
qshield plan --rate 100 --suite X25519+ECDSA-P256 --calibration calibration.toml --format json >plan.json

# A fleet whose keys were rotated and encrypted, on each database.
control() { qshield control "$@" --passphrase-file ../passphrase; }
fleet() (
    mkdir "$1" "$1/answers" && cd "$1"
    export QSHIELD_HOME=$PWD/home
    trap 'kill $(jobs -p); wait' EXIT
    start listening qshield control serve --passphrase-file ../passphrase "${@:2}"
    control invite --name web --label tenant=acme >"$work/invite"
    start following qshield serve --home web --to 8080 --allow app --join-file "$work/invite"
    nodes=($!)
    control invite --name app --replicas --valid 30d --max-uses 5 --network 127.0.0.0/8 --label tier=edge >join.token
    control invite --name app --replicas >revoked.token
    control remove --join-token "$(cat revoked.token)"
    start following qshield connect --listen 9080 --to 8443 --server-name web --join-file join.token
    nodes+=($!)
    for _ in 1 2 3; do curl -fsS http://127.0.0.1:9080/; done
    control grant --name auditor >auditor.token
    control grant --name deploy --role enroller --may-invite app >deploy.token
    control target --tenant acme --key-exchange 99.9
    qshield scan hosts 127.0.0.1:8080,8081 --scanner fixture --send --token-file <(control grant --name sensor --role scanner)
    control evidence --out evidence-before-rotation.json

    qshield key generate --algorithm SLH-DSA-SHA2-128f --out root.key
    control add-root --root-key root.key
    control rotate-keys --root-key root.key
    control ca-request >"$work/fleet.csr"
    (cd .. && sign "$work/fleet.csr") >"$work/signed.crt"
    control ca-import "$work/signed.crt" ../company.crt
    control apply compatible --label tenant=acme
    stop "${nodes[@]}"

    control evidence --out evidence.json
    for command in nodes history keys grants target inventory; do control $command --format json >answers/$command.json; done
    for list in map services findings; do
        curl -fsSk --oauth2-bearer "$(cat auditor.token)" "https://localhost:7443/$list?format=csv" >answers/$list.csv
    done
)
fleet sqlite

install -d -o postgres "$work/data"
as_postgres=(env -u LD_PRELOAD -C / setpriv --reuid postgres --regid postgres --clear-groups)
"${as_postgres[@]}" initdb -D "$work/data" -U tester --no-sync
start 'ready to accept' "${as_postgres[@]}" postgres -D "$work/data" -h 127.0.0.1 -k ''
fleet postgres --database postgres://tester@127.0.0.1/postgres
# An older psql refuses the lines that are cut.
pg_dump --no-owner --no-privileges postgres://tester@127.0.0.1/postgres | grep -v '^\\\(un\)\?restrict' >postgres/dump.sql
find . -name '*.lock' -delete
