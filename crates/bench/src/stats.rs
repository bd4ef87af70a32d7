//! The few statistics that the benchmarks report.

/// Student's t for a two-sided 95% interval, from one degree of freedom up.
const T_95: [f64; 20] = [
    12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13,
    2.12, 2.11, 2.10, 2.09, 2.09,
];

/// Measurements in rising order. A statistic that needs more samples is NaN, which JSON writes as null.
pub(crate) struct Samples(Vec<f64>);

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut sorted = Vec::from_iter(values);
        sorted.sort_by(f64::total_cmp);
        Self(sorted)
    }
}

impl Samples {
    pub(crate) fn mean(&self) -> f64 {
        self.0.iter().sum::<f64>() / self.count()
    }

    pub(crate) fn deviation(&self) -> f64 {
        let mean = self.mean();
        let squares: f64 = self.0.iter().map(|value| (value - mean).powi(2)).sum();
        (squares / (self.count() - 1.0).max(0.0)).sqrt()
    }

    /// Half the width of the mean's 95% confidence interval. It errs wide past 21 samples.
    pub(crate) fn margin(&self) -> f64 {
        T_95[self.0.len().saturating_sub(2).min(T_95.len() - 1)] * self.deviation()
            / self.count().sqrt()
    }

    /// By nearest rank, so it is always a value that was measured.
    pub(crate) fn percentile(&self, percent: usize) -> f64 {
        let rank = (self.0.len() * percent).div_ceil(100);
        self.0.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
    }

    pub(crate) fn up_to(&self, most: f64) -> Self {
        Self(self.0.iter().copied().take_while(|value| *value <= most).collect())
    }

    /// Welch's t for the difference of the two means.
    pub(crate) fn welch(&self, other: &Self) -> f64 {
        let spread = |samples: &Self| samples.deviation().powi(2) / samples.count();
        (self.mean() - other.mean()) / (spread(self) + spread(other)).sqrt()
    }

    pub(crate) fn count(&self) -> f64 {
        self.0.len() as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_match_those_worked_by_hand() {
        let (first, second) =
            (Samples::from_iter([5.0, 1.0, 4.0, 2.0, 3.0]), Samples::from_iter([6.0, 8.0, 10.0]));
        let found = [first.mean(), first.deviation(), first.margin(), first.welch(&second)];
        for (found, expected) in found.into_iter().zip([3.0, 1.5811, 1.9658, -3.6927]) {
            assert!((found - expected).abs() < 1e-4, "{found} {expected}");
        }
        let hundred: Samples = (1..=100).map(f64::from).collect();
        assert_eq!([50, 95, 99].map(|percent| hundred.percentile(percent)), [50.0, 95.0, 99.0]);
    }

    #[test]
    fn too_few_samples_give_no_figure() {
        let (none, one) = (Samples::from_iter([]), Samples::from_iter([1.0]));
        assert!(
            [none.mean(), none.deviation(), none.percentile(50), one.margin()]
                .iter()
                .all(|it| it.is_nan())
        );
    }
}
