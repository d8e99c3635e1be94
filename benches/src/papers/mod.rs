//! The source papers' claims, tried on their own settings and on public data. The baselines live here.

mod ants;
pub mod drft;
pub mod entropy;
mod grid;

use std::path::Path;

use anyhow::Result;

pub fn run(data: &Path, plots: &Path, seeds: u64) -> Result<()> {
    std::fs::create_dir_all(plots)?;
    entropy::run(data, plots, seeds)?;
    drft::run(data, plots, seeds)?;
    ants::run(data, plots, seeds)?;
    grid::run(plots, seeds)
}
