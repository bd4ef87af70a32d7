//! The key rate of measurement-device-independent QKD, with the relay halfway along the fibre.
//!
//! This is the asymptotic decoy-state model of Ma and Razavi, arXiv:1204.4856. `docs/reference/qkd.md` says
//! what it leaves out.

use crate::KEY_BITS;

const LOSS_DB_PER_KM: f64 = 0.2;
const DETECTOR_EFFICIENCY: f64 = 0.145;
/// For each detector and pulse.
const DARK_COUNT: f64 = 3e-6;
/// What error correction discloses, as a multiple of the Shannon limit.
const CORRECTION_COST: f64 = 1.16;
/// Our choice: the model counts by the pulse.
const PULSES_PER_SECOND: f64 = 1e7;

#[derive(Clone, Copy)]
pub struct Fibre {
    /// From end to end.
    pub kilometres: f64,
    /// The share of bits that misalignment or an eavesdropper flips, up to one half.
    pub error_rate: f64,
}

impl Fibre {
    pub fn keys_per_second(self) -> f64 {
        self.bits_per_pulse() * PULSES_PER_SECOND / KEY_BITS as f64
    }

    /// At the best brightness, and never below zero.
    fn bits_per_pulse(self) -> f64 {
        (1..=100).map(|step| self.secret_bits(f64::from(step) / 100.0)).fold(0.0, f64::max)
    }

    /// What single-photon pairs keep secret, less what correcting all pairs gives away. `photons`
    /// is the mean number in a pulse.
    fn secret_bits(self, photons: f64) -> f64 {
        let arm = DETECTOR_EFFICIENCY * 10f64.powf(-LOSS_DB_PER_KM * self.kilometres / 2.0 / 10.0);
        let quiet = 1.0 - DARK_COUNT;
        // Every announcement needs two of the four detectors to stay quiet.
        let others_quiet = quiet.powi(2);

        let both_arrive = arm.powi(2) / 2.0;
        let with_dark_counts =
            (4.0 - 3.0 * arm) * arm * DARK_COUNT + (2.0 * (1.0 - arm) * DARK_COUNT).powi(2);
        let single_yield = both_arrive + with_dark_counts;
        let single_errors = (self.error_rate * both_arrive + with_dark_counts / 2.0) / single_yield;
        let single_gain = others_quiet * single_yield * (photons * (-photons).exp()).powi(2);

        let arriving = arm * photons;
        let no_light = (-arriving).exp();
        let scale = 2.0 * others_quiet * no_light;
        let right = scale * (1.0 - quiet * no_light.sqrt()).powi(2);
        let wrong = scale * DARK_COUNT * (bessel_i0(arriving) - quiet * no_light);
        let gain = right + wrong;
        let errors = (self.error_rate * right + (1.0 - self.error_rate) * wrong) / gain;

        single_gain * (1.0 - entropy(single_errors)) - CORRECTION_COST * gain * entropy(errors)
    }
}

/// Dark counts keep `share` strictly between 0 and 1.
fn entropy(share: f64) -> f64 {
    -share * share.log2() - (1.0 - share) * (1.0 - share).log2()
}

/// Three terms of the series are within 1e-8, since `x` is at most the detector's efficiency.
fn bessel_i0(x: f64) -> f64 {
    1.0 + x.powi(2) / 4.0 + x.powi(4) / 64.0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bits(kilometres: f64, error_rate: f64) -> f64 {
        Fibre { kilometres, error_rate }.bits_per_pulse()
    }

    /// Bounds from three intensities give 4.68e-6, 4.88e-6 and 4.92e-6 with decoys of 0.005, 0.001
    /// and 0.0002 photons, and this model is their limit.
    #[test]
    fn a_hundred_kilometres_give_the_limit_of_the_decoy_bounds() {
        assert!((4.92e-6..4.95e-6).contains(&bits(100.0, 0.015)), "{}", bits(100.0, 0.015));
    }

    #[test]
    fn keys_last_to_forty_decibels_and_not_much_further() {
        assert!(bits(200.0, 0.015) > 0.0);
        assert_eq!(bits(260.0, 0.015), 0.0);
    }

    #[test]
    fn length_and_errors_only_lower_the_rate() {
        for kilometres in (0..=200).step_by(10).map(f64::from) {
            for errors in (0..50).map(|percent| f64::from(percent) / 100.0) {
                let here = bits(kilometres, errors);
                for worse in [bits(kilometres + 10.0, errors), bits(kilometres, errors + 0.01)] {
                    assert!(worse < here || worse == 0.0, "{kilometres} km, {errors}");
                }
            }
        }
    }

    /// At 11% the two entropies alone take the whole bit.
    #[test]
    fn an_eavesdroppers_errors_leave_no_key() {
        assert!(bits(0.0, 0.05) > 0.0);
        for errors in [0.11, 0.25, 0.5] {
            assert_eq!(bits(0.0, errors), 0.0);
        }
    }
}
