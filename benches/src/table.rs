//! Markdown output, a row at a time, and the statistics that go in it.

pub fn heading(title: &str, columns: &[&str]) {
    println!("\n### {title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

#[macro_export]
macro_rules! row {
    ($($cell:expr),+ $(,)?) => { println!("| {} |", [$($cell.to_string()),+].join(" | ")) };
}

/// By nearest rank, so 0.5 is the median and 1 the maximum.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((share * sorted.len() as f64).ceil() as usize).saturating_sub(1)]
}

pub fn median_and_worst(seconds: &[f64]) -> String {
    format!("{:.2} s | {:.2} s", quantile(seconds, 0.5), quantile(seconds, 1.0))
}

pub fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

pub fn deviation(values: &[f64]) -> f64 {
    let centre = mean(values.iter().copied());
    mean(values.iter().map(|value| (value - centre).powi(2))).sqrt()
}
