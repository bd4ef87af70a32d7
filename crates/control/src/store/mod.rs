//! The database: SQLite for one control plane, or PostgreSQL for replicas. All SQL is in this folder,
//! in a file for each table or group of tables.

macro_rules! execute {
    ($db:expr, $sql:expr $(, $value:expr)* $(,)?) => {
        sqlx::query($sql)$(.bind($value))*.execute(&mut *$db).await?.rows_affected()
    };
}

macro_rules! fetch_all {
    ($db:expr, $sql:expr $(, $value:expr)* $(,)?) => {
        sqlx::query_as($sql)$(.bind($value))*.fetch_all(&mut *$db).await?
    };
}

macro_rules! fetch_one {
    ($db:expr, $sql:expr $(, $value:expr)* $(,)?) => {
        sqlx::query_as($sql)$(.bind($value))*.fetch_one(&mut *$db).await?
    };
}

macro_rules! fetch_optional {
    ($db:expr, $sql:expr $(, $value:expr)* $(,)?) => {
        sqlx::query_as($sql)$(.bind($value))*.fetch_optional(&mut *$db).await?
    };
}

/// SQL for when a row of `nodes` was last heard. An attached node is as fresh as its control plane's heartbeat.
macro_rules! last_heard {
    () => {
        "COALESCE((SELECT seen_at FROM replicas WHERE id = nodes.replica), nodes.seen_at, enrolled_at)"
    };
}

/// SQL for what a row of `nodes` has confirmed, and any earlier session that may be another process too.
macro_rules! confirmed_position {
    () => {
        "COALESCE((SELECT MIN(earlier.position) FROM earlier_sessions AS earlier \
         WHERE earlier.holder = nodes.holder AND earlier.position < nodes.position), position)"
    };
}

pub(crate) mod alerts;
pub(crate) mod audit;
pub(crate) mod backup;
pub(crate) mod database_url;
pub(crate) mod earlier_sessions;
pub(crate) mod findings;
pub(crate) mod gaps;
pub(crate) mod grants;
pub(crate) mod invites;
pub(crate) mod join_tokens;
pub(crate) mod nodes;
pub(crate) mod participants;
pub(crate) mod peers;
pub(crate) mod replicas;
pub(crate) mod reports;
pub(crate) mod retention;
pub(crate) mod revisions;
pub(crate) mod revocations;
pub(crate) mod schema;
pub(crate) mod targets;
pub(crate) mod traffic;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use sqlx::any::{AnyConnectOptions, AnyPoolOptions};
use sqlx::pool::PoolConnection;
use sqlx::{Any, AnyPool, ConnectOptions, Transaction};

use self::database_url::DatabaseUrl;

pub(crate) type Connection = sqlx::AnyConnection;

const TIMEOUT: Duration = Duration::from_secs(10);
const POSTGRES_CONNECTIONS: u32 = 8;
/// Far below either database's limit on parameters.
const NAMES_PER_STATEMENT: usize = 500;

pub(crate) struct Store {
    pool: AnyPool,
    /// Whether other replicas may write to it.
    pub(crate) is_shared: bool,
}

impl Store {
    /// One connection, so that nothing waits on SQLite's own locks.
    pub(crate) async fn sqlite(path: &Path) -> Result<Self> {
        let name = percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
        let url = format!("sqlite:{name}?mode=rwc");
        let options = AnyPoolOptions::new().max_connections(1).test_before_acquire(false);
        let pool = connect(options, &url).await.with_context(|| path.display().to_string())?;
        Ok(Self { pool, is_shared: false })
    }

    /// No error quotes the URL, which may hold a password.
    pub(crate) async fn postgres(url: &DatabaseUrl) -> Result<Self> {
        let options =
            AnyPoolOptions::new().max_connections(POSTGRES_CONNECTIONS).after_connect(|db, _| {
                // A replica that hangs mustn't keep the others' lock.
                let limit = "SET idle_in_transaction_session_timeout = '10s'";
                Box::pin(async move { sqlx::raw_sql(limit).execute(db).await.map(drop) })
            });
        let pool = connect(options, url.expose()).await;
        Ok(Self { pool: pool.with_context(|| url.advice())?, is_shared: true })
    }

    /// Never ask for another connection while holding one: SQLite has no second.
    pub(crate) async fn read(&self) -> Result<PoolConnection<Any>> {
        Ok(self.pool.acquire().await?)
    }

    /// Writers take turns, over all replicas.
    pub(crate) async fn write(&self) -> Result<Transaction<'static, Any>> {
        if !self.is_shared {
            return Ok(self.pool.begin_with("BEGIN IMMEDIATE").await?);
        }
        // At a stricter level, it would see the database as it was before the wait for the lock.
        let mut tx = self.pool.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
        // The number is "qshield" in ASCII.
        execute!(tx, "SELECT 1 FROM pg_advisory_xact_lock(31933564650351716)");
        Ok(tx)
    }
}

/// Runs `statement`, which ends in `IN`, for these nodes. Its own parameters are the numbers and
/// then the texts. Gives how many rows it changed.
async fn for_nodes(
    db: &mut Connection,
    statement: &'static str,
    (numbers, texts): (&[i64], &[&str]),
    node_ids: &[String],
) -> Result<u64> {
    let (first, mut changed) = (numbers.len() + texts.len() + 1, 0);
    for chunk in node_ids.chunks(NAMES_PER_STATEMENT) {
        let places: Vec<String> =
            (first..first + chunk.len()).map(|index| format!("${index}")).collect();
        let sql = sqlx::AssertSqlSafe(format!("{statement} ({})", places.join(",")));
        let query = numbers
            .iter()
            .fold(sqlx::query(sql).persistent(false), |query, number| query.bind(*number));
        let texts = texts.iter().copied().chain(chunk.iter().map(String::as_str));
        changed += texts
            .fold(query, |query, text| query.bind(text))
            .execute(&mut *db)
            .await?
            .rows_affected();
    }
    Ok(changed)
}

async fn connect(options: AnyPoolOptions, url: &str) -> Result<AnyPool> {
    sqlx::any::install_default_drivers();
    let target = url.parse::<AnyConnectOptions>()?.disable_statement_logging();
    Ok(options.acquire_timeout(TIMEOUT).connect_with(target).await?)
}

#[cfg(test)]
impl Store {
    async fn temporary() -> Result<(tempfile::TempDir, Transaction<'static, Any>)> {
        let folder = tempfile::tempdir()?;
        let mut tx = Self::sqlite(&folder.path().join("db")).await?.write().await?;
        schema::migrate(&mut tx, schema::MIGRATIONS).await?;
        Ok((folder, tx))
    }
}
