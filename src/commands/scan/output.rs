//! The flags that every scan shares: how findings are ranked, and where they go.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use qshield_base::text::printable;
use qshield_findings::{
    Change, Finding, Found, Profile, RiskTimeline, Scan, Scanned, SensitivePattern, Sites,
    Threshold, Years, report,
};

use super::table;
use super::upload::Uploader;
use crate::support::invocation::{Argument, Invocation};
use crate::support::output::{check_savable, print_text, refuse_foreign_ending, save};

const MAX_NAME_BYTES: usize = 255;
/// The flags that say what a scan was pointed at. Others, such as `--pattern`, may be private.
const TARGET_FLAGS: &str = "targets ports interface network context namespace pkcs11 name";
const MAX_NAMED_TARGETS: usize = 20;
const FOUND_SOMETHING: u8 = 3;

#[derive(Args)]
#[command(next_help_heading = "Risk")]
pub(super) struct RiskFlags {
    /// A TOML file that gives networks, names and paths a tenant and a data lifetime
    #[arg(long, value_name = "FILE")]
    sites: Option<PathBuf>,
    /// How long data must stay secret, where no site says [default: 5]
    #[arg(long, value_name = "YEARS")]
    data_lifetime: Option<Years>,
    /// How long a migration takes [default: 3]
    #[arg(long, value_name = "YEARS")]
    migration_time: Option<Years>,
    /// How long until there is a quantum computer [default: 10]
    #[arg(long, value_name = "YEARS")]
    years_to_quantum: Option<Years>,
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub(super) struct OutputFlags {
    /// [default: table, or by the ending of --out]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<ReportFormat>,
    /// Write to this file, and not to standard output
    #[arg(long, short, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Give the advice that would meet this guidance, and add its verdicts to the table
    #[arg(long, value_name = "cnsa2|nist|bsi|us-federal|eu")]
    profile: Option<&'static Profile>,
    /// Exit with 3 if a finding is this bad: critical, moderate, unknown, low, cleartext, classical, or fails a profile. What couldn't be judged fails every level
    #[arg(long, value_name = "LEVEL", value_delimiter = ',')]
    fail_on: Vec<Threshold>,
    /// Let findings that couldn't be judged pass --fail-on, unless its level is unknown or low
    #[arg(long, requires = "fail_on")]
    allow_unknown: bool,
    /// Also send the findings to the control plane, as `qshield control` would reach it
    #[arg(long)]
    send: bool,
    /// The token for --send [default: QSHIELD_TOKEN, or else the control plane in the home]
    #[arg(long, value_name = "FILE", requires = "send")]
    token_file: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum ReportFormat {
    Table,
    Json,
    /// CycloneDX 1.6
    Cbom,
    /// CycloneDX 1.7
    #[value(name = "cbom-1.7")]
    Cbom17,
    Csv,
    /// SARIF 2.1.0
    Sarif,
    Html,
}

pub(super) struct ReportSink {
    flags: OutputFlags,
    format: ReportFormat,
    uploader: Option<Uploader>,
}

impl RiskFlags {
    pub(super) fn is_given(&self) -> bool {
        self.sites.is_some() || self.timeline() != RiskTimeline::default()
    }

    pub(super) fn sites(&self, patterns: Vec<SensitivePattern>) -> Result<Sites> {
        let mut sites = self.sites.as_deref().map(Sites::read).transpose()?.unwrap_or_default();
        sites.timeline = self.timeline().or(sites.timeline);
        sites.patterns.extend(patterns);
        Ok(sites)
    }

    fn timeline(&self) -> RiskTimeline {
        let Self { data_lifetime, migration_time, years_to_quantum, .. } = *self;
        RiskTimeline { data_lifetime, migration_time, years_to_quantum }
    }
}

impl OutputFlags {
    /// For a scan that replaces the last one of its name.
    pub(super) fn check_name(&self, name: Option<&str>, example: &str) -> Result<()> {
        ensure!(
            name.is_some() || !self.send,
            "--send needs --name, such as {example}, so that the next scan replaces this one"
        );
        ensure!(
            name.is_none_or(|name| (1..=MAX_NAME_BYTES).contains(&name.len())),
            "give --name from 1 to {MAX_NAME_BYTES} bytes"
        );
        Ok(())
    }

    /// Called before a scan, so that a long one isn't lost to a mistake here.
    pub(super) fn open(self, home: Option<&Path>) -> Result<ReportSink> {
        self.out.iter().for_each(|out| refuse_foreign_ending(out, "out"));
        let format = self.format();
        self.out.as_deref().map(check_savable).transpose()?;
        let uploader = self.send.then(|| Uploader::connect(self.token_file.as_deref(), home));
        Ok(ReportSink { uploader: uploader.transpose()?, flags: self, format })
    }

    /// Why the scan doesn't pass `--fail-on`, if it doesn't.
    fn gate(&self, scan: &Scan) -> Option<String> {
        let levels = Some(&self.fail_on).filter(|levels| !levels.is_empty())?;
        let new = scan.findings.iter().filter(|one| !one.is_in_baseline());
        let (bad, rest): (Vec<_>, Vec<_>) =
            new.partition(|one| levels.iter().any(|level| level.is_reached_by(one)));
        let is_undecided = |one: &&&Finding| levels.iter().any(|level| level.is_undecided_for(one));
        let undecided =
            if self.allow_unknown { 0 } else { rest.iter().filter(is_undecided).count() };
        let failing = format!(
            "{} of {} findings don't pass --fail-on",
            bad.len() + undecided,
            scan.findings.len()
        );
        let unreadable = scan.files.as_ref().map_or(0, |tree| tree.skipped.unreadable);
        let found_no_file = scan.files.as_ref().is_some_and(|tree| {
            tree.read + tree.ignored + tree.skipped.binary + tree.objects.unwrap_or(0) == 0
        });
        if undecided > 0 {
            Some(format!(
                "{failing}; {undecided} of them only because they couldn't be judged, which --allow-unknown lets pass"
            ))
        } else if !bad.is_empty() {
            Some(failing)
        } else if scan.left_out > 0 || unreadable > 0 {
            Some("what was left out or unreadable can't pass --fail-on".to_owned())
        } else if scan.findings.is_empty() && scan.closed_ports > 0 && !self.allow_unknown {
            Some(
                "no port was open, so nothing was judged; --allow-unknown lets that pass --fail-on"
                    .to_owned(),
            )
        } else if scan.findings.is_empty() && found_no_file && !self.allow_unknown {
            Some("there was no file to read; --allow-unknown lets that pass --fail-on".to_owned())
        } else {
            None
        }
    }

    /// Exits if the ending of `--out` names none.
    fn format(&self) -> ReportFormat {
        let name =
            self.out.as_deref().map(|out| out.to_string_lossy().to_lowercase()).unwrap_or_default();
        let endings = [
            (".cdx.json", ReportFormat::Cbom),
            (".sarif", ReportFormat::Sarif),
            (".sarif.json", ReportFormat::Sarif),
            (".json", ReportFormat::Json),
            (".csv", ReportFormat::Csv),
            (".html", ReportFormat::Html),
            (".htm", ReportFormat::Html),
            (".txt", ReportFormat::Table),
            (".log", ReportFormat::Table),
        ];
        let by_name = endings
            .into_iter()
            .find(|(ending, _)| name.ends_with(ending))
            .map(|(_, format)| format);
        match (self.format.or(by_name), self.out.as_deref().and_then(Path::extension)) {
            (Some(format), _) => format,
            (None, None) => ReportFormat::Table,
            (None, Some(ending)) => Invocation::current().refuse(&format!(
                "--out: .{} isn't a format that qshield writes; use .html, .json, .csv, .sarif, .cdx.json or .txt, or give --format",
                ending.display()
            )),
        }
    }
}

impl ReportSink {
    pub(super) fn deliver(&mut self, scan: &Scan, changes: Option<&[Change]>) -> Result<ExitCode> {
        scan.warnings.iter().for_each(|warning| eprintln!("warning: {}", printable(warning)));
        self.write(scan, changes)?;
        self.send(scan)?;
        let Some(problem) = self.flags.gate(scan) else { return Ok(ExitCode::SUCCESS) };
        eprintln!("{problem}");
        Ok(FOUND_SOMETHING.into())
    }

    /// Whether a scan that is still running has anywhere to go.
    pub(super) fn takes_updates(&self) -> bool {
        self.flags.out.is_some() || self.uploader.is_some()
    }

    pub(super) fn update(&mut self, scan: &Scan) -> Result<()> {
        self.flags.out.as_ref().map_or(Ok(()), |_| self.write(scan, None))?;
        self.send(scan)
    }

    fn write(&self, scan: &Scan, changes: Option<&[Change]>) -> Result<()> {
        let profile = self.flags.profile;
        let own = scan.scanned.is_empty().then(|| [scanned_now(scan)]);
        let scanned = own.as_ref().map_or(&scan.scanned[..], |own| own);
        // The page has every profile's advice, and chooses among them itself.
        let advised = profile.filter(|_| !matches!(self.format, ReportFormat::Html));
        let advised = advised.map(|profile| with_advice(scan, profile, self.format));
        let scan = advised.as_ref().unwrap_or(scan);
        let text = match self.format {
            ReportFormat::Table => table::render(scan, changes, profile),
            ReportFormat::Json => report::json(scan, scanned, changes)?,
            ReportFormat::Cbom => serde_json::to_string_pretty(&report::cbom(scan))? + "\n",
            ReportFormat::Cbom17 => serde_json::to_string_pretty(&report::cbom_1_7(scan))? + "\n",
            ReportFormat::Csv => report::csv(scan)?,
            ReportFormat::Sarif => serde_json::to_string_pretty(&report::sarif(scan))? + "\n",
            ReportFormat::Html => report::html(scan, scanned, changes, profile),
        };
        match &self.flags.out {
            Some(out) => save(out, &text),
            None => print_text(&text),
        }
    }

    fn send(&mut self, scan: &Scan) -> Result<()> {
        self.uploader.as_mut().map_or(Ok(()), |uploader| uploader.send(scan))
    }
}

fn scanned_now(scan: &Scan) -> Scanned {
    let Invocation { command, arguments } = Invocation::current();
    let mut words = command;
    let is_target = |flag: &String| TARGET_FLAGS.split(' ').any(|one| one == flag);
    let reads_here = words == ["scan", "files"]
        && arguments.iter().all(|one| one.flag.as_ref().is_some_and(|flag| flag != "pkcs11"));
    words.extend(reads_here.then(|| ".".to_owned()));
    for Argument { flag, mut values } in
        arguments.into_iter().filter(|one| one.flag.as_ref().is_none_or(is_target))
    {
        let rest = values.split_off(values.len().min(MAX_NAMED_TARGETS)).len();
        words.push(
            flag.map_or_else(|| values.join(" "), |flag| format!("--{flag} {}", values.join(","))),
        );
        words.extend((rest > 0).then(|| format!("and {rest} more")));
    }
    Scanned { what: words.join(" "), time: scan.time }
}

fn with_advice(scan: &Scan, profile: &Profile, format: ReportFormat) -> Scan {
    let mut scan = scan.clone();
    for finding in &mut scan.findings {
        finding.advice = profile.advice(finding);
        // Not in JSON, where a later report would take it for the finding's own.
        if let (ReportFormat::Table, Some(replacement)) = (format, profile.replacement(finding))
            && let Found::File(file) = &mut finding.found
        {
            file.replacement = Some(replacement);
        }
    }
    scan
}
