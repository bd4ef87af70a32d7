//! Targets in a file: one to a line, or a table as a spreadsheet saves it.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use qshield_base::csv_file::{Sheet, heading, normalised};
use qshield_base::files::read_text_or_stdin;

use super::port_scan::open_ports;
use super::ports::Ports;
use super::target::{Target, without_password};

const MAX_BYTES: u64 = 64 << 20;

/// Each column's headings, in lower case and letters alone. Of several for the host, a row's first
/// filled one is used.
#[rustfmt::skip]
const HOST: [&str; 15] = [
    "target", "targets", "url", "endpoint", "host", "hosts", "hostname", "fqdn", "ipaddress", "ip",
    "server", "address", "cidr", "network", "domain",
];
#[rustfmt::skip]
const PORT: [&str; 9] = [
    "port", "ports", "tcpport", "portnumber", "portno", "serviceport", "serverport", "destinationport", "dstport",
];
const PROTOCOL: [&str; 3] = ["protocol", "scheme", "starttls"];

pub fn read_targets(path: &Path) -> Result<Vec<Target>> {
    let (name, text) = (path.display(), read_text_or_stdin(path, MAX_BYTES)?);
    if let Some(open) = open_ports(&text) {
        ensure!(!open.is_empty(), "{name} is a port scan that found no open TCP port");
        return open
            .iter()
            .map(|one| one.to_string().parse().map_err(|why: String| anyhow!(why)))
            .collect();
    }
    let targets = parse(&text).map_err(|(line, problem)| anyhow!("{name}:{line}: {problem}"))?;
    if targets.is_empty() {
        bail!("{name} has no targets; write one to a line, such as db.example:5432");
    }
    Ok(targets)
}

fn parse(text: &str) -> Result<Vec<Target>, (u64, String)> {
    let text = normalised(text);
    let Some(sheet) = Sheet::find(&text, known_headings, is_surely_a_target) else {
        let read = |(line, number)| {
            bare_line(line).map_err(|problem| (number, without_password(line, problem)))
        };
        return Ok(text.lines().zip(1..).map(read).collect::<Result<Vec<_>, _>>()?.concat());
    };
    let (header, has_stray_quote) = (&sheet.header, text.matches('"').count() % 2 == 1);
    let columns = |headings: &[&str]| -> Vec<usize> {
        headings
            .iter()
            .filter_map(|wanted| header.iter().position(|cell| heading(cell) == *wanted))
            .collect()
    };
    let columns = [columns(&HOST), columns(&PORT), columns(&PROTOCOL)];
    let target = |cells: &[String]| {
        let [host, port, protocol] = columns
            .each_ref()
            .map(|all| all.iter().filter_map(|at| cells.get(*at)).find(|cell| !cell.is_empty()));
        if has_stray_quote && cells.iter().any(|cell| cell.contains('\n')) {
            return Err("a quote opens here and is never closed".to_owned());
        }
        if cells.iter().skip(header.len()).any(|cell| !cell.is_empty()) {
            return Err("the row has more cells than the header; put quotes around a cell with a separator in it".to_owned());
        }
        let target =
            with_port(host.ok_or("the row has no host")?.parse()?, port.map(String::as_str))?;
        target.with_scheme(protocol.map_or("", |protocol| protocol))
    };
    sheet.rows().map(|(line, cells)| target(&cells).map_err(|problem| (line, problem))).collect()
}

fn is_surely_a_target(cell: &str) -> bool {
    cell.trim_end_matches('.').contains(['.', ':']) && cell.parse::<Target>().is_ok()
}

/// A host could be called `server`, but not beside another target or a number.
fn known_headings(cells: &[String]) -> usize {
    let is_value = |cell: &String| cell.contains("://") || cell.parse::<Ports>().is_ok();
    let count =
        |known: &[&str]| cells.iter().filter(|cell| known.contains(&&*heading(cell))).count();
    if count(&HOST) == 0 || cells.iter().any(is_value) { 0 } else { count(&HOST) + count(&PORT) }
}

/// A target and perhaps its port, or several targets that can't be taken for words.
fn bare_line(line: &str) -> Result<Vec<Target>, String> {
    let words =
        line.split(|letter: char| letter.is_whitespace()).take_while(|word| !word.starts_with('#'));
    let cells = words.flat_map(|word| word.split([';', '|'])).flat_map(|cell| {
        match cell.parse::<Target>() {
            Ok(_) => vec![cell],
            Err(_) => cell.split(',').collect(),
        }
    });
    let cells: Vec<&str> =
        cells.map(|cell| cell.trim_matches(['"', '\''])).filter(|cell| !cell.is_empty()).collect();
    match cells[..] {
        [target] => Ok(vec![target.parse()?]),
        [target, port] if port.bytes().all(|byte| byte.is_ascii_digit()) => Ok(vec![with_port(target.parse()?, Some(port))?]),
        _ if cells.iter().all(|cell| cell.contains(['.', ':'])) => cells.iter().map(|cell| cell.parse()).collect(),
        _ => Err("this isn't one target; begin a title with #, or give a table a header such as host,port".to_owned()),
    }
}

fn with_port(target: Target, port: Option<&str>) -> Result<Target, String> {
    // A spreadsheet may write a whole number with a fraction.
    let ports = port
        .map(|port| port.trim_end_matches(".0").trim_end_matches("/tcp").parse())
        .transpose()?;
    match (&target.ports, ports) {
        (Some(own), Some(beside)) if *own != beside && target.service.is_none() => {
            Err("the host has one port and its row another; keep one".to_owned())
        }
        (_, ports) => Ok(Target { ports: ports.or(target.ports.clone()), ..target }),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_list_reads_the_same_however_it_was_saved() {
        let expected = parse("db.example:5432\n[::1]:22\n10.0.0.0/30:443").unwrap();
        assert_eq!(expected.len(), 3);
        for text in [
            "# ours\r\n\r\nDB.example.:5432  # the database\r\n[::1]:22\r10.0.0.1/30:443",
            "db.example,5432\n::1 22\n\"10.0.0.0/30\";443;\n",
            "db.example:5432, [::1]:22 10.0.0.0/30:443",
            "Servers, March\n;;\nOwner;Host Name;PORT\n\"Doe; J\";db.example;5432\n;;\nx;::1;22.0\nx;10.0.0.0/30;443\n",
            "sep=,\nhostname,ip,port\ndb.example,10.9.9.9,5432\n,::1,22\n,10.0.0.0/30,443/tcp",
            "db.example:5432\n::1,22\n10.0.0.0/30,443,",
            "Hosts,,\n#,Domain,Server,Port #\n#1,example,db.example,5432\n#N/A,,::1,22\n# gone,,old.example,1\n3,,10.0.0.0/30,443",
            "target\tnote\ndb.example:5432\tmain, old\n[::1]:22\n10.0.0.0/30:443\n",
        ] {
            assert_eq!(parse(text).as_ref(), Ok(&expected), "{text}");
        }
    }

    #[test]
    fn no_host_is_dropped_or_taken_from_a_path() {
        let names = |text| {
            Vec::from_iter(
                parse(text).unwrap().iter().map(|one| one.name().unwrap_or("range").to_owned()),
            )
        };
        assert_eq!(names("web.example\nserver\nmail"), ["web.example", "server", "mail"]);
        assert_eq!(
            names("https://a.example/@joe\nhttps://b.example/,https://c.example/"),
            ["a.example", "b.example", "c.example"]
        );
        assert_eq!(parse("ssh://10.0.0.0/24").unwrap()[0].host.size(), 256);
    }

    #[test]
    fn no_port_of_a_long_list_is_dropped() {
        let ports = Vec::from_iter((1..=2000).rev().map(|port| port.to_string()));
        assert!(parse(&format!("a:{},5-9,7-1500", ports.join(","))) == parse("a:1-2000"));
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_never_with_a_password() {
        for (text, line, expected) in [
            ("a\n\nb:99999", 3, "isn't a port"),
            ("Our servers\na", 1, "begin a title with #"),
            ("host,port\n\n\na,https", 4, "isn't a port"),
            ("host,port\n,1", 2, "no host"),
            ("host,port\na:1,2", 2, "keep one"),
            ("host,port\na,22,443", 2, "more cells"),
            ("10.0.0.256", 1, "isn't a host"),
            ("10.0.0.1-20", 1, "isn't a host"),
            ("10.0.0.0/33", 1, "isn't a network"),
            ("gopher://a", 1, "isn't a protocol"),
            ("postgres://joe:hunter2@a$b/db", 1, "leave out the login"),
            ("postgres://joe:1234#hunter2@db", 1, "leave out the login"),
            ("postgres://joe:hunter2;x@db.example", 1, "leave out the login"),
            ("db.example,joe@corp.example", 1, "leave out the login"),
            ("10.0.0.0/255.255.255.0", 1, "isn't a network"),
            ("https://10.0.0.1/16", 1, "a page or a network"),
            ("web.example,server", 1, "isn't one target"),
            ("host,note\na,\"19 inch\nb,x", 2, "never closed"),
        ] {
            let (at, problem) = parse(text).unwrap_err();
            assert!(
                at == line && problem.contains(expected) && !problem.contains("hunter2"),
                "{at}: {problem}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_text_is_read_or_refused_at_one_of_its_lines(text in "(host|port|a\\.b|[0-9]{1,3}|://|[\\[\\]:/,;\"#@é \n\t-]){0,30}") {
            if let Err((line, _)) = parse(&text) {
                prop_assert!((1..=text.lines().count() as u64).contains(&line));
            }
        }
    }
}
