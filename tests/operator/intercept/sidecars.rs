//! Sidecars with rules in their files, on hosts of their own.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use rustix::process::Signal;
use socket2::{Domain, SockRef, Socket, Type};

use super::{Service, nft_that_refuses, open, ping};
use crate::support::client::read_until_reset;
use crate::support::hosts::{BETWEEN, Host, shell, with_hosts};
use crate::support::{Finished, Gateway, PATIENCE, Sandbox, assert_says, eventually};

const OTHER_FIREWALL: &str = "nft 'table inet other { chain input { type filter hook input priority 0; ct state invalid drop; }; }'";

fn list(addresses: &[SocketAddr]) -> String {
    serde_json::to_string(addresses).unwrap()
}

fn outbound(addresses: &[SocketAddr], node: &str) -> String {
    format!("[[intercept.outbound]]\naddress = {}\nnode = '{node}.test'\n", list(addresses))
}

fn inbound(addresses: &[SocketAddr], node: &str) -> String {
    format!("[[intercept.inbound]]\naddress = {}\nallow = '{node}.test'\n", list(addresses))
}

fn configure(sandbox: &Sandbox, name: &str, rules: &str) {
    if !sandbox.path(&format!("{name}.crt")).exists() {
        sandbox.issue(name, "");
    }
    let tls = format!("ca = 'ca/root.crt'\ncert = '{name}.crt'\nkey = '{name}.key'");
    sandbox.write(&format!("{name}.toml"), format!("[intercept]\n{tls}\n{rules}"));
}

fn sidecar(sandbox: &Sandbox, host: &Host, name: &str, rules: &str) -> Gateway {
    configure(sandbox, name, rules);
    host.run(|| sandbox.start(&format!("run {name}.toml")))
}

/// How many packets with the secret in them have left a host. It counts after every other chain.
fn count_leaks(host: &Host) -> impl Fn() -> bool {
    // "a secret", after a TCP header with timestamps.
    let rule = "oif != lo meta l4proto tcp @th,256,64 0x6120736563726574 counter";
    host.shell(&format!("nft 'table inet leaks {{ chain out {{ type filter hook postrouting priority 500; {rule}; }}; }}'"));
    || !host.shell("nft list table inet leaks").contains("packets 0 ")
}

#[test]
#[ignore = "needs nftables; run scripts/ci/system-tests"]
fn nothing_leaves_in_the_clear_without_the_sidecar_and_remove_puts_the_firewall_back() {
    with_hosts(|app, db| {
        let (sandbox, service) = (Sandbox::with_ca(), Service::on(&db, 5432));
        let firewalls = || [&app, &db].map(|host| host.shell("nft --stateless list ruleset"));
        let leaks = [&app, &db].map(count_leaks);
        db.shell(OTHER_FIREWALL);
        let before = firewalls();
        let mut server = sidecar(&sandbox, &db, "db", &inbound(&service.addresses, "app"));
        let mut client = sidecar(&sandbox, &app, "app", &outbound(&service.addresses, "db"));
        let streams = service.addresses.map(|address| open(&app, address).unwrap());
        assert_eq!(service.callers(), ["10.9.0.3", "fd09::3"]);
        app.run(|| sandbox.fails("intercept remove", 1, "stop it first"));
        app.run(|| sandbox.fails("run app.toml", 1, "a host has one sidecar"));

        let all_fail = || {
            assert!(streams.iter().all(|stream| ping(stream).is_err()));
            assert!(service.addresses.iter().all(|address| open(&app, *address).is_err()));
            assert_eq!(service.callers().len(), 2);
        };
        server.kill();
        all_fail();
        client.kill();
        all_fail();
        assert!(service.addresses.iter().all(|address| TcpStream::connect(address).is_err()));
        assert!(!leaks[0]() && !leaks[1]());

        for host in [&app, &db] {
            assert_eq!(host.run(|| sandbox.json("intercept remove"))["removed"], true);
            assert_eq!(host.run(|| sandbox.json("intercept remove"))["removed"], false);
        }
        assert_eq!(firewalls(), before);
        assert!(service.addresses.iter().all(|address| open(&app, *address).is_ok()));
        assert!(leaks[0]() && leaks[1]());
    });
}

#[test]
#[ignore = "needs nftables; run scripts/ci/system-tests"]
fn a_program_and_its_sidecar_can_take_each_others_ports_right_after_a_reset() {
    with_hosts(|app, db| {
        let (sandbox, address) = (Sandbox::with_ca(), db.port(5432)[0]);
        let service = db.run(|| TcpListener::bind(address).unwrap());
        let _server = sidecar(&sandbox, &db, "db", &inbound(&[address], "app"));
        let client = sidecar(&sandbox, &app, "app", &outbound(&[address], "db"));
        app.shell("echo 40000 40001 > /proc/sys/net/ipv4/ip_local_port_range");
        // The sidecar gets the other port. Connection tracking remembers each for ten seconds.
        for (round, port) in [40000, 40001].into_iter().enumerate() {
            let socket = app.run(|| Socket::new(Domain::IPV4, Type::STREAM, None).unwrap());
            socket.bind(&SocketAddr::from(([0; 4], port)).into()).unwrap();
            socket.connect(&address.into()).unwrap();
            let mut near = TcpStream::from(socket);
            near.write_all(b"a secret").unwrap();
            let (mut far, mut first) = (service.accept().unwrap().0, [0; 8]);
            far.read_exact(&mut first).unwrap();
            assert_eq!(&first, b"a secret");
            SockRef::from(&far).set_linger(Some(Duration::ZERO)).unwrap();
            drop(far);
            read_until_reset(near);
            assert_eq!(client.access(round)["outcome"], "upstream_aborted");
        }
    });
}

#[test]
#[ignore = "needs nftables; run scripts/ci/system-tests"]
fn a_flow_from_before_is_reset_at_either_end_whether_or_not_it_was_tracked() {
    with_hosts(|app, db| {
        let (sandbox, addresses) = (Sandbox::with_ca(), db.port(5432));
        let listener = db.run(|| TcpListener::bind("[::]:5432").unwrap());
        configure(&sandbox, "app", &outbound(&addresses, "db"));
        configure(&sandbox, "db", &inbound(&addresses, "app"));
        let leaks = [&app, &db].map(count_leaks);
        let pair = |address| {
            (app.run(|| TcpStream::connect(address).unwrap()), listener.accept().unwrap().0)
        };
        let assert_reset = |mut stream: &TcpStream| {
            stream.set_read_timeout(Some(PATIENCE)).unwrap();
            let kind = stream.read(&mut [0]).unwrap_err().kind();
            assert!(
                [ErrorKind::ConnectionReset, ErrorKind::ConnectionAborted].contains(&kind),
                "{kind}"
            );
        };
        // With no `ss`, only the rules stop a flow.
        sandbox.write("bin/keep", "");
        shell(&format!("ln -s $(command -v nft) {}", sandbox.path("bin").display()));
        for _is_tracked in [false, true] {
            let idle = addresses.map(pair);
            app.run(|| sandbox.ok("intercept apply app.toml"));
            idle.iter().flat_map(|(near, far)| [near, far]).for_each(assert_reset);
            app.run(|| sandbox.ok("intercept remove"));

            let sending = addresses.map(pair);
            let mut apply = sandbox.qshield("intercept apply app.toml");
            apply.env("PATH", sandbox.path("bin"));
            let done = app.run(|| Finished::run(apply));
            assert!(done.code == 0 && done.stderr.contains("next packet"), "{done:?}");
            for (near, _) in &sending {
                (&mut &*near).write_all(b"a secret").unwrap();
                assert_reset(near);
            }
            app.run(|| sandbox.ok("intercept remove"));

            let (pushing, asking) = (addresses.map(pair), addresses.map(pair));
            db.run(|| sandbox.ok("intercept apply db.toml"));
            for ((_, pusher), (asker, _)) in pushing.iter().zip(&asking) {
                (&mut &*pusher).write_all(b"a secret").unwrap();
                assert_reset(pusher);
                (&mut &*asker).write_all(b"more").unwrap();
                assert_reset(asker);
            }
            db.run(|| sandbox.ok("intercept remove"));
            app.shell(OTHER_FIREWALL);
            db.shell(OTHER_FIREWALL);
        }
        assert!(!leaks[0]() && !leaks[1]());
    });
}

#[test]
#[ignore = "needs nftables; run scripts/ci/system-tests"]
fn the_wrong_node_the_wrong_port_and_a_direct_connection_are_refused() {
    with_hosts(|app, db| {
        let sandbox = Sandbox::with_ca();
        let services = [1, 2, 3, 4, 5].map(|port| Service::on(&db, port));
        let [listed, not_ours, unlisted, steered, misnamed] =
            services.each_ref().map(|one| one.addresses);
        let inbounds = inbound(&[listed, misnamed].concat(), "app") + &inbound(&not_ours, "other");
        let server = sidecar(&sandbox, &db, "db", &inbounds);
        let plain = db.run(|| {
            sandbox.start("serve --listen [::]:6 --public --to 1 --cert db.crt --key db.key")
        });
        let outbounds = outbound(&[listed, not_ours, unlisted, steered, db.port(6)].concat(), "db")
            + &outbound(&misnamed, "other");
        let client = sidecar(&sandbox, &app, "app", &outbounds);
        // As someone on the path could, and as a rule that the sidecar doesn't know would.
        app.shell("nft 'table inet path { chain out { type nat hook output priority 0; tcp dport 4 dnat ip to 10.9.0.3:1; tcp dport 4 dnat ip6 to [fd09::3]:1; }; }'");
        db.shell("nft 'table inet stale { chain in { type nat hook prerouting priority 0; tcp dport 3 redirect to :302; }; }'");

        for (addresses, who, says) in [
            (misnamed, &client, "other.test"),
            (not_ours, &server, "refused_name"),
            (unlisted, &server, "dialled 10.9.0.3:3, which no rule lists"),
            (steered, &server, "isn't a sidecar's stream for port 1"),
            (db.port(6), &client, "no sidecar answered"),
            (db.port(302), &server, "no_route"),
            (
                ["127.0.0.1:301", "[::1]:301"].map(|door| door.parse().unwrap()),
                &client,
                "dialled 127.0.0.1:301",
            ),
        ] {
            assert!(addresses.iter().all(|address| open(&app, *address).is_err()), "{says}");
            who.wait_for(says);
        }
        assert_eq!(client.outcome("refused_certificate")["listener"], "outbound 10.9.0.3:5");
        drop(plain);
        let called = || services.iter().map(|one| one.callers().len()).collect::<Vec<_>>();
        // A host with no sidecar is refused too, and so is a good certificate at the door itself.
        assert!(ping(&TcpStream::connect(misnamed[0]).unwrap()).is_err());
        let flags = "--ca ca/root.crt --cert app.crt --key app.key --server-name db.test";
        let direct =
            sandbox.connect(&format!("--to 10.9.0.3:302 --alpn qshield-intercept/1:5 {flags}"));
        assert!(ping(&TcpStream::connect(direct.address()).unwrap()).is_err());
        assert_eq!(called()[1..], [0; 4]);
        assert!(listed.iter().all(|address| open(&app, *address).is_ok()));
    });
}

#[test]
#[ignore = "needs nftables; run scripts/ci/system-tests"]
fn another_tables_marks_and_masquerading_neither_loop_nor_leak() {
    with_hosts(|app, db| {
        let (sandbox, service) = (Sandbox::with_ca(), Service::on(&db, 1));
        let (container, address) = (Host::new("container", 9), service.addresses[0]);
        app.shell("echo 1 > /proc/sys/net/ipv4/ip_forward; echo 0 | tee /proc/sys/net/ipv4/conf/*/send_redirects");
        app.shell("nft 'table ip docker { chain out { type nat hook postrouting priority 100; masquerade; }; }'");
        app.shell("nft 'table ip marks { chain out { type route hook output priority -150; meta mark set meta mark | 0x10000; }; }'");
        container.shell("ip route add 10.9.0.3 via 10.9.0.2");
        let old = open(&container, address).unwrap();
        assert_eq!(service.callers(), ["10.9.0.2"]);

        let _server = sidecar(&sandbox, &db, "db", &inbound(&[address], "app"));
        let client = sidecar(&sandbox, &app, "app", &outbound(&[address], "db"));
        let has_leaked = count_leaks(&app);
        (&mut &old).write_all(b"a secret").unwrap();
        let brief = std::time::Duration::from_millis(300);
        assert!(container.run(|| TcpStream::connect_timeout(&address, brief)).is_err());
        let _draining = open(&app, address).unwrap();
        assert!(!has_leaked());

        client.signal(Signal::TERM);
        eventually("it can be removed", || app.run(|| sandbox.run("intercept remove")).code == 0);
        assert!(!app.shell("nft list tables").contains("qshield"));
    });
}

#[test]
#[ignore = "needs nftables; run scripts/ci/system-tests"]
fn rules_follow_the_file_and_come_back_after_a_flush() {
    with_hosts(|app, db| {
        let (sandbox, first, second) =
            (Sandbox::with_ca(), Service::on(&db, 1), Service::on(&db, 2));
        let both = [first.addresses, second.addresses].concat();
        let from_app = "from = ['10.9.0.2', 'fd09::2']\n";
        let _server = sidecar(&sandbox, &db, "db", &(inbound(&both, "app") + from_app));
        let client = sidecar(&sandbox, &app, "app", &outbound(&first.addresses[..1], "db"));
        let lasting = open(&app, first.addresses[0]).unwrap();
        assert!(open(&app, second.addresses[1]).is_err());

        configure(&sandbox, "app", &outbound(&both, "db"));
        client.wait_for("intercepting 4 outbound");
        app.run(|| sandbox.ok("intercept apply app.toml"));
        assert!(ping(&lasting).is_ok() && open(&app, second.addresses[1]).is_ok());
        assert!(ping(&TcpStream::connect(second.addresses[0]).unwrap()).is_ok());
        assert_eq!(second.callers(), ["fd09::3", BETWEEN]);

        let rules = app.shell("nft list table inet qshield");
        for (index, damage) in
            ["flush ruleset", "flush chain inet qshield leaving"].into_iter().enumerate()
        {
            app.shell(&format!("nft {damage}"));
            client.wait_for_nth(index, "so it was put back");
            assert_eq!(app.shell("nft list table inet qshield"), rules);
        }
        sandbox.write("app.toml", "[[serve]]\nlisten = 0");
        eventually("the table is gone", || app.shell("nft list ruleset").is_empty());
    });
}

#[test]
#[ignore = "needs nftables; run scripts/ci/system-tests"]
fn a_flush_lets_nothing_out_in_the_clear_and_cuts_no_connection() {
    with_hosts(|app, db| {
        let (sandbox, service) = (Sandbox::with_ca(), Service::on(&db, 5432));
        let server = sidecar(&sandbox, &db, "db", &inbound(&service.addresses, "app"));
        let client = sidecar(&sandbox, &app, "app", &outbound(&service.addresses, "db"));
        let lasting = service.addresses.map(|address| open(&app, address).unwrap());
        let ends = [(&app, &client), (&db, &server)];
        for round in 0..2 {
            // Stopped, neither can put its table back before the connections are made.
            for (host, sidecar) in ends {
                sidecar.signal(Signal::STOP);
                host.shell("nft flush ruleset");
            }
            let has_leaked = count_leaks(&app);
            let fresh =
                service.addresses.map(|address| app.run(|| TcpStream::connect(address).unwrap()));
            fresh.iter().for_each(|mut stream| stream.write_all(b"a secret").unwrap());
            let stranger = TcpStream::connect(service.addresses[0]).unwrap();
            ends.iter().for_each(|(_, sidecar)| sidecar.signal(Signal::CONT));
            for (_, sidecar) in ends {
                sidecar.wait_for_nth(2 * round, "so it was put back");
            }
            assert!(lasting.iter().chain(&fresh).all(|stream| ping(stream).is_ok()));
            assert!(ping(&stranger).is_err() && !has_leaked());

            // The next round shows that a new `nft` takes over.
            for (_, sidecar) in ends {
                let (threads, owner) = (format!("/proc/{}/task", sidecar.pid()), "--interactive");
                shell(&format!(
                    "for child in $(cat {threads}/*/children); do \
                     if grep -q -e {owner} /proc/$child/cmdline; then kill -9 $child; fi; done"
                ));
                sidecar.wait_for_nth(2 * round + 1, "so it was put back");
            }
        }
    });
}

#[test]
#[ignore = "needs nftables; run scripts/ci/system-tests"]
fn nothing_of_a_reload_that_nft_refuses_takes_effect() {
    with_hosts(|app, db| {
        let (sandbox, service) = (Sandbox::with_ca(), Service::on(&db, 1));
        sandbox.write("p.toml", "extends = 'hybrid'\ndrain = '0s'");
        let rules = |addresses: &[SocketAddr], node| {
            format!("policy = 'p.toml'\n{}", inbound(addresses, node))
        };
        configure(&sandbox, "db", &rules(&service.addresses, "app"));
        let mut command = sandbox.qshield("run db.toml");
        command.env("PATH", nft_that_refuses(&sandbox));
        let server = db.run(|| Gateway::spawn(command));
        server.wait_for("listening on ");
        let _client = sidecar(&sandbox, &app, "app", &outbound(&service.addresses, "db"));
        let lasting = open(&app, service.addresses[0]).unwrap();
        let other = Host::new("other", 4);
        let _other_client = sidecar(&sandbox, &other, "other", &outbound(&service.addresses, "db"));

        sandbox.write("refuse", "");
        configure(&sandbox, "db", &rules(&[service.addresses, db.port(2)].concat(), "other"));
        eventually("nft is asked", || sandbox.path("asked").exists());
        assert!(open(&other, service.addresses[0]).is_err());
        sandbox.write("answer", "");
        assert!(server.wait_for("reload refused").contains("no rule was changed"));
        assert!(ping(&lasting).is_ok() && open(&other, service.addresses[0]).is_err());
        assert_eq!(service.callers().len(), 1);

        std::fs::remove_file(sandbox.path("refuse")).unwrap();
        server.signal(Signal::HUP);
        server.wait_for("reloaded");
        assert!(open(&other, service.addresses[0]).is_ok() && ping(&lasting).is_err());
    });
}

#[test]
#[ignore = "needs nftables; run scripts/ci/system-tests"]
fn rules_apply_whole_or_not_at_all_and_a_missing_privilege_is_named() {
    with_hosts(|app, db| {
        let sandbox = Sandbox::with_ca();
        let many = Vec::from_iter((1000..1250).flat_map(|port| db.port(port)));
        configure(&sandbox, "app", &outbound(&many, "db"));
        let applied = app.run(|| sandbox.json("intercept apply app.toml"));
        assert_eq!(
            (applied["outbound"].as_array().unwrap().len(), &applied["warnings"]),
            (500, &serde_json::json!([]))
        );
        let rules = app.shell("nft list ruleset");

        configure(&sandbox, "app", &outbound(&db.port(1), "db"));
        let binary = env!("CARGO_BIN_EXE_qshield");
        for command in ["intercept apply app.toml", "intercept remove", "run app.toml"] {
            let weak = sandbox
                .command("setpriv", &format!("--bounding-set=-net_admin {binary} {command}"));
            let done = app.run(|| Finished::run(weak));
            assert_eq!(done.code, 1);
            assert_says(&done.stderr, "CAP_NET_ADMIN: run it as root");
        }
        // As on a kernel that lacks something which the last chain needs.
        let nft = shell("command -v nft");
        sandbox.write(
            "bin/nft",
            format!("#!/bin/sh\nsed 's/iif \"lo\" return/jump missing/' | {} \"$@\"", nft.trim()),
        );
        shell(&format!("chmod +x {}", sandbox.path("bin/nft").display()));
        let mut apply = sandbox.qshield("intercept apply app.toml");
        apply.env("PATH", format!("{}:/usr/bin:/bin", sandbox.path("bin").display()));
        assert_says(&app.run(|| Finished::run(apply)).stderr, "no rule was changed");
        assert_eq!(app.shell("nft list ruleset"), rules);
    });
}

#[test]
#[ignore = "needs nftables; run scripts/ci/system-tests"]
fn upgraded_sidecars_keep_their_flows_and_their_rules() {
    with_hosts(|app, db| {
        let (sandbox, service) = (Sandbox::with_ca(), Service::on(&db, 5432));
        let leaks = [&app, &db].map(count_leaks);
        let server = sidecar(&sandbox, &db, "db", &inbound(&service.addresses, "app"));
        let client = sidecar(&sandbox, &app, "app", &outbound(&service.addresses, "db"));
        let open_both = || service.addresses.map(|address| open(&app, address).unwrap());
        let mut streams = Vec::from(open_both());
        for (gateway, host) in [(&server, &db), (&client, &app)].repeat(2) {
            let newest = gateway.upgrade().as_raw_nonzero();
            streams.extend(open_both());
            let tables = host.shell("nft list tables | grep qshield | sort");
            assert_eq!(tables, format!("table inet qshield\ntable inet qshield_{newest}\n"));
        }

        // Only the newest process puts a table back.
        app.shell("nft delete table inet qshield");
        client.wait_for("so it was put back");
        open_both();
        streams.iter().for_each(|stream| ping(stream).unwrap());
        assert!(!leaks[0]() && !leaks[1]());
    });
}
