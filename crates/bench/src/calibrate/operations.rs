//! The CPU time of each public-key operation, as TLS does it.

use std::num::NonZero;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use qshield_crypto::SigningKey;
use qshield_crypto::algorithm::RSA;
use qshield_plan::{Operation, Primitive, Suite};

use crate::machine::thread_time;
use crate::operations::{MESSAGE, rsa_key};

pub(super) struct Timer {
    primitive: Primitive,
    key: Option<SigningKey>,
    /// For each of its operations.
    spent: [Duration; 3],
    runs: u32,
}

impl Timer {
    pub(super) fn new(primitive: Primitive) -> Result<Self> {
        let key = match primitive.algorithm {
            rsa if *rsa == RSA => Some(rsa_key(8 * primitive.output_len)?),
            other if primitive.signs() => Some(SigningKey::generate_for(other)?),
            _ => None,
        };
        Ok(Self { primitive, key, spent: [Duration::ZERO; 3], runs: 0 })
    }

    /// Runs at least once, unless earlier turns have already taken far longer.
    pub(super) fn measure(&mut self, each: Duration) -> Result<()> {
        if self.runs == 1 && self.spent[0] > 25 * each {
            return Ok(());
        }
        let end = Instant::now() + each * self.primitive.operations().len() as u32;
        loop {
            self.run()?;
            if Instant::now() >= end {
                return Ok(());
            }
        }
    }

    pub(super) fn seconds(&self) -> impl Iterator<Item = ((&'static str, Operation), f64)> {
        let each = self.spent.map(|spent| spent.as_secs_f64() / f64::from(self.runs));
        self.primitive
            .operations()
            .iter()
            .map(|operation| (self.primitive.name, *operation))
            .zip(each)
    }

    fn run(&mut self) -> Result<()> {
        let (mut last, mut totals) = (thread_time(), self.spent.iter_mut());
        let mut step_done = || {
            let now = thread_time();
            totals.next().into_iter().for_each(|total| *total += now - last);
            last = now;
        };
        if let Some(key) = &self.key {
            let signature = key.sign(&MESSAGE)?;
            step_done();
            key.public_key().verify(&MESSAGE, &signature)?;
            step_done();
        } else {
            let exchanged = qshield_tls::exchange_keys(self.primitive.algorithm, step_done);
            exchanged.with_context(|| format!("{} failed", self.primitive))?;
        }
        self.runs += 1;
        Ok(())
    }
}

/// ρ: what each CPU does of a suite's operations when all work, over what one does alone.
pub(super) fn parallel_efficiency(suite: &Suite, time: Duration) -> Result<f64> {
    let rate = || {
        let primitives = [suite.key_exchange].into_iter().chain(suite.chain().take(1));
        let mut timers = primitives.map(Timer::new).collect::<Result<Vec<_>>>()?;
        let (start, mut runs) = (Instant::now(), 0.0);
        while runs == 0.0 || start.elapsed() < time {
            timers.iter_mut().try_for_each(Timer::run)?;
            runs += 1.0;
        }
        anyhow::Ok(runs / start.elapsed().as_secs_f64())
    };
    let cpus = thread::available_parallelism().map_or(1, NonZero::get);
    let (alone, together) = (
        rate()?,
        thread::scope(|scope| {
            let threads: Vec<_> = (0..cpus).map(|_| scope.spawn(rate)).collect();
            threads
                .into_iter()
                .map(|one| one.join().map_err(|_| anyhow!("a thread failed"))?)
                .sum::<Result<f64>>()
        })?,
    );
    Ok(together / (alone * cpus as f64))
}
