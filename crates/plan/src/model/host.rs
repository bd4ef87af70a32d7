//! A machine, and the time that a connection takes of it.

use std::path::Path;
use std::rc::Rc;

use qshield_base::files::FileError;

use super::calibration::Calibration;

const BUILT_IN: &str = "built-in";

/// A calibration, and where it came from.
pub(crate) struct LabelledCalibration {
    pub(crate) label: String,
    pub(crate) calibration: Calibration,
}

/// What is absent is the profile's.
#[derive(Clone)]
pub(crate) struct Host {
    /// It may be a fraction, or infinite.
    pub(crate) cpus: f64,
    pub(crate) clock: Option<f64>,
    pub(crate) cpu_efficiency: f64,
    pub(crate) parallel_efficiency: Option<f64>,
    pub(crate) overhead: Option<f64>,
    pub(crate) io_delay: Option<f64>,
    pub(crate) memory_per_connection: Option<f64>,
    pub(crate) profile: Rc<LabelledCalibration>,
}

/// What one end spends on a connection.
#[derive(Clone, Copy, Default)]
pub(crate) struct Work {
    /// (1 + α) · c
    pub(crate) cycles: f64,
    /// δ + β · H
    pub(crate) delay: f64,
}

impl LabelledCalibration {
    /// A file's, or else the built-in one.
    pub(crate) fn load(path: Option<&Path>) -> Result<Rc<Self>, FileError> {
        Ok(Rc::new(Self {
            label: path.map_or(BUILT_IN.to_owned(), |path| path.display().to_string()),
            calibration: path.map_or_else(Calibration::built_in, Calibration::read)?,
        }))
    }

    pub(crate) fn is_built_in(&self) -> bool {
        self.label == BUILT_IN
    }
}

impl Host {
    pub(crate) fn new(cpus: f64, profile: Rc<LabelledCalibration>) -> Self {
        Self {
            cpus,
            clock: None,
            cpu_efficiency: 1.0,
            parallel_efficiency: None,
            overhead: None,
            io_delay: None,
            memory_per_connection: None,
            profile,
        }
    }

    pub(crate) fn calibration(&self) -> &Calibration {
        &self.profile.calibration
    }

    pub(crate) fn work(&self, side: usize, public_key_cycles: f64, handshake_bytes: f64) -> Work {
        let role = self.calibration().roles[side];
        Work {
            cycles: (1.0 + self.overhead.unwrap_or(role.overhead)) * public_key_cycles,
            delay: self.io_delay.unwrap_or(role.io_delay + role.per_byte * handshake_bytes),
        }
    }

    /// f · η
    pub(crate) fn useful_clock(&self) -> f64 {
        self.clock.unwrap_or(self.calibration().clock) * self.cpu_efficiency
    }

    /// T
    pub(crate) fn seconds(&self, work: Work) -> f64 {
        work.cycles / self.useful_clock() + work.delay
    }

    /// ρ · N, the seconds of work that it can do in a second.
    pub(crate) fn capacity(&self) -> f64 {
        self.effective(self.cpus)
    }

    /// The CPUs that would give this capacity.
    pub(crate) fn cpus_for(&self, capacity: f64) -> f64 {
        if self.parallel_efficiency.is_none() && capacity <= 1.0 {
            capacity
        } else {
            capacity / self.parallel()
        }
    }

    pub(crate) fn memory_per_connection(&self) -> f64 {
        self.memory_per_connection.unwrap_or(self.calibration().memory_per_connection)
    }

    /// A measured ρ is of several CPUs, and takes nothing from the first.
    fn effective(&self, cpus: f64) -> f64 {
        let alone = if self.parallel_efficiency.is_none() { cpus.min(1.0) } else { 0.0 };
        alone.max(cpus * self.parallel())
    }

    fn parallel(&self) -> f64 {
        self.parallel_efficiency.unwrap_or(self.calibration().parallel_efficiency)
    }
}

impl Work {
    pub(crate) fn plus(self, times: f64, other: Self) -> Self {
        Self { cycles: self.cycles + times * other.cycles, delay: self.delay + times * other.delay }
    }
}
