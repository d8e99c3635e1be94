//! The formulas of DRFT, dynamic replication of fault-tolerant scheduling.

/// A term of `SL` is divided by its range over the candidates, but by no less than this, so that noise among nearly
/// equal nodes is not magnified into a full point.
const LEAST_RANGE: f64 = 0.25;

/// The share of a task that its backup does ahead: more for a task far from the exit, and on an unsafe node.
///
/// `step` is the longest path from the task to an exit task, and `deepest_step` the job's highest.
pub fn backup_level(lambda: f64, safety: f64, step: usize, deepest_step: usize) -> f64 {
    if step == 0 { 0.0 } else { ((lambda - safety) / (deepest_step + 1 - step) as f64).clamp(0.0, 1.0) }
}

/// `SL` for each candidate, from its load, unsafety and slowness. The lowest is best.
pub fn selection_levels(candidates: &[[f64; 3]]) -> Vec<f64> {
    let scales = [0, 1, 2].map(|term| {
        let values = candidates.iter().map(|terms| terms[term]);
        let (least, most) = values.fold((f64::MAX, f64::MIN), |(least, most), x| (least.min(x), most.max(x)));
        (least, (most - least).max(LEAST_RANGE))
    });
    let level = |terms: &[f64; 3]| terms.iter().zip(scales).map(|(x, (least, range))| (x - least) / range).sum();
    candidates.iter().map(level).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_level_falls_towards_the_exit_and_rises_with_unsafety() {
        assert_eq!([2, 1, 0].map(|step| backup_level(1.5, 1.0, step, 2)), [0.5, 0.25, 0.0]);
        assert_eq!([0.75, 0.25].map(|safety| backup_level(1.5, safety, 2, 2)), [0.75, 1.0]);
        assert_eq!(backup_level(0.5, 1.0, 2, 2), 0.0);
    }

    #[test]
    fn a_small_difference_in_load_does_not_outweigh_a_large_one_in_safety() {
        let levels = selection_levels(&[[0.50, 0.5, 0.0], [0.51, 0.0, 0.0]]);
        assert!(levels[0] == 1.0 && (levels[1] - 0.04).abs() < 1e-9, "{levels:?}");
    }
}
