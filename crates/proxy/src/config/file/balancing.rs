//! The keys about health checks in the file that `qshield run` takes.

use qshield_base::files::FileError;
use qshield_base::toml_file::Table;

use crate::config::balancing::{HealthCheck, check_count, check_host, check_port, check_time};

/// What is left out comes from `inherited`.
pub(crate) fn health_check(
    table: &mut Table<'_>,
    inherited: HealthCheck,
) -> Result<HealthCheck, FileError> {
    Ok(HealthCheck {
        probe: table.one("health_check", str::parse)?.or(inherited.probe),
        interval: table.one("health_check_interval", check_time)?.or(inherited.interval),
        timeout: table.one("health_check_timeout", check_time)?.or(inherited.timeout),
        rise: table.one("health_check_rise", check_count)?.or(inherited.rise),
        fall: table.one("health_check_fall", check_count)?.or(inherited.fall),
        port: table.one("health_check_port", check_port)?.or(inherited.port),
        host: table.one("health_check_host", check_host)?.or(inherited.host),
    })
}
