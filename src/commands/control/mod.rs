//! `qshield control`: the server, and the commands that call its API.

mod access;
mod change;
mod evidence;
mod flows;
mod follow;
mod members;
mod observe;
mod period;
mod serve;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::{Args, Subcommand};
use qshield_agent::Client;
use qshield_control::plane::ControlHome;
use serde_json::Value;

use crate::support::output::{Output, plain};

#[derive(Args)]
pub(crate) struct Control {
    /// Call a control plane elsewhere, with a token from `control grant` in this file, or else in
    /// QSHIELD_TOKEN [default: the one in the home, as its administrator]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the control plane
    Serve(serve::Serve),
    /// Print a single-use token that enrols one node
    Invite(members::Invite),
    /// List the nodes and their revisions
    Nodes(Output),
    /// Revoke nodes everywhere, or withdraw their invites
    Remove(members::Remove),
    /// Name the clients and nodes that a policy would cut off
    Preview(change::Preview),
    /// Roll a policy out, unless it would cut off a known client
    Apply(change::Apply),
    /// Undo the last apply, as a new revision; repeat it to go further back
    Rollback(change::Rollback),
    /// Show the latest rollout, and the last day's alerts
    Status(Output),
    /// List the revisions
    History(observe::History),
    /// Show what was negotiated, by service and tenant
    Traffic(observe::Traffic),
    /// Show what scans have sent, by tenant. As JSON it is a scan, which `qshield report` takes
    Inventory(observe::Inventory),
    /// List the critical flows between nodes that `scan live` has seen, and which are protected
    Flows(Output),
    /// Have the sidecars at both ends of a flow carry it over post-quantum TLS
    Protect(flows::Choice),
    /// Put a protected flow back as it was
    Unprotect(flows::Unprotect),
    /// Set or list how much of each tenant's traffic should be quantum-safe
    Target(observe::Target),
    /// Make a signed report for a period, or verify one offline
    Evidence(evidence::Evidence),
    /// Print a token for the dashboard and the API
    Grant(access::Grant),
    /// List the grants
    Grants(Output),
    /// End a grant
    Revoke(access::Revoke),
    /// Copy the SQLite database while it is in use
    Backup(serve::Backup),
}

impl Control {
    pub(crate) fn execute(self, home: Option<PathBuf>) -> Result<()> {
        let home =
            || home.as_deref().context("give the control plane's home with --home or QSHIELD_HOME");
        let client = || connect(self.token_file.as_deref(), home());
        match self.command {
            Command::Serve(serve) => serve.execute(home()?),
            Command::Invite(invite) => invite.execute(&mut client()?),
            Command::Nodes(output) => members::list(&mut client()?, &output),
            Command::Remove(remove) => remove.execute(&mut client()?),
            Command::Preview(preview) => preview.execute(client),
            Command::Apply(apply) => apply.execute(client),
            Command::Rollback(rollback) => rollback.execute(&mut client()?),
            Command::Status(output) => observe::status(&mut client()?, &output),
            Command::History(history) => history.execute(&mut client()?),
            Command::Traffic(traffic) => traffic.execute(&mut client()?),
            Command::Inventory(inventory) => inventory.execute(&mut client()?),
            Command::Flows(output) => flows::list(&mut client()?, &output),
            Command::Protect(choice) => choice.protect(&mut client()?),
            Command::Unprotect(unprotect) => unprotect.execute(&mut client()?),
            Command::Target(target) => target.execute(&mut client()?),
            Command::Evidence(evidence) => evidence.execute(home(), client),
            Command::Grant(grant) => grant.execute(&mut client()?),
            Command::Grants(output) => access::list(&mut client()?, &output),
            Command::Revoke(revoke) => revoke.execute(&mut client()?),
            Command::Backup(backup) => backup.execute(home()?),
        }
    }
}

pub(crate) fn connect(token_file: Option<&Path>, home: Result<&Path>) -> Result<Client> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    match (token_file, variable("QSHIELD_TOKEN")) {
        (Some(file), _) => Client::with_token(qshield_agent::read_token(file)?),
        (None, Some(text)) => {
            Client::with_token(text.parse().map_err(|why| anyhow!("QSHIELD_TOKEN: {why}"))?)
        }
        (None, None) => {
            let uid = || format!("uid-{}", rustix::process::getuid().as_raw());
            let folder = ControlHome::of(home?);
            Client::as_administrator(
                folder.administrator()?,
                Box::new(move || folder.addresses()),
                &variable("SUDO_USER").or_else(|| variable("USER")).unwrap_or_else(uid),
            )
        }
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A heading and then a row for each object in `list`. A field is a key, or a JSON pointer.
fn rows<const N: usize>(list: &Value, columns: [(&str, &str); N]) -> Vec<[String; N]> {
    let cell = |item: &Value, field: &str| match item.pointer(field).unwrap_or(&item[field]) {
        Value::Null => "-".to_owned(),
        Value::Bool(flag) => if *flag { "yes" } else { "no" }.to_owned(),
        Value::Object(pairs) => pairs
            .iter()
            .map(|(key, value)| format!("{key}={}", plain(value)))
            .collect::<Vec<_>>()
            .join(","),
        other => plain(other),
    };
    let body = items(list).map(|item| columns.map(|(_, field)| cell(item, field)));
    [columns.map(|(heading, _)| heading.to_owned())].into_iter().chain(body).collect()
}

/// The same, as lines to put among others.
fn lines<const N: usize>(list: &Value, columns: [(&str, &str); N]) -> Vec<String> {
    let rows: Vec<_> = rows(list, columns)
        .into_iter()
        .map(|row| row.map(|cell| qshield_base::text::printable(&cell)))
        .collect();
    crate::support::output::table(&rows).lines().map(str::to_owned).collect()
}

fn print_lines(output: &Output, lines: Vec<String>, fields: Value) -> Result<()> {
    output.print(lines.into_iter().map(|line| [line]), fields)
}
