//! The chart as SVG. Text goes in as text nodes, which the library escapes.

use std::path::Path;

use anyhow::{Context, Result};
use svg::{
    Document, Node,
    node::element::{Line, Rectangle, Text},
};

use super::{Stretch, end_of, in_order, stretches};
use crate::{
    api::Outcome,
    cli::output::{duration, plain},
    sim::AttemptSpan,
};

const ROW: f64 = 20.0;
const CHARACTER: f64 = 7.3;
const PLOT_WIDTH: f64 = 640.0;
const MARGIN: f64 = 12.0;

fn colour(stretch: Stretch) -> &'static str {
    match stretch {
        Stretch::Starting => "#e9dfc4",
        Stretch::Waiting => "#d3d9df",
        Stretch::Ahead => "#8ec6e6",
        Stretch::Running => "#2a7f62",
    }
}

/// One titled chart below the other, on one scale.
pub fn save_svg(path: &Path, charts: &[(String, &[AttemptSpan])]) -> Result<()> {
    let label = |attempt: &AttemptSpan| format!("{} #{} {}", attempt.task, attempt.number, attempt.node);
    let widest = charts.iter().flat_map(|(_, attempts)| *attempts).map(|attempt| label(attempt).chars().count()).max();
    let left = 2.0 * MARGIN + widest.unwrap_or(0) as f64 * CHARACTER;
    let end = charts.iter().map(|(_, attempts)| end_of(attempts)).fold(0.1, f64::max);
    let x = |time: f64| left + time / end * PLOT_WIDTH;

    let mut document = Document::new().set("font-family", "monospace").set("font-size", 12);
    document.append(Rectangle::new().set("width", "100%").set("height", "100%").set("fill", "white"));
    let mut y = MARGIN;
    for (title, attempts) in charts {
        document.append(text(title, MARGIN, y).set("font-weight", "bold"));
        for tick in ticks(end) {
            let (top, bottom) = (y + ROW, y + ROW * (attempts.len() + 1) as f64);
            document.append(
                Line::new()
                    .set("x1", x(tick))
                    .set("x2", x(tick))
                    .set("y1", top)
                    .set("y2", bottom)
                    .set("stroke", "#e6e6e6"),
            );
            document.append(text(&duration(tick), x(tick), y).set("text-anchor", "middle").set("fill", "#666"));
        }
        for attempt in in_order(attempts) {
            y += ROW;
            document.append(text(&label(attempt), MARGIN, y));
            stretches(attempt)
                .for_each(|(stretch, from, to)| document.append(bar(stretch, x(from), y, x(to) - x(from))));
            if let Some(outcome @ (Outcome::Lost | Outcome::Failed)) = attempt.outcome {
                document.append(text(&format!("× {outcome}"), x(attempt.ended) + 3.0, y).set("fill", "#c0392b"));
            }
        }
        y += 2.0 * ROW;
    }
    let mut legend = left;
    for stretch in Stretch::ALL {
        document.append(bar(stretch, legend, y, 14.0));
        document.append(text(&stretch.to_string(), legend + 20.0, y));
        legend += 40.0 + stretch.to_string().len() as f64 * CHARACTER;
    }
    let (width, height) = (left + PLOT_WIDTH + 70.0, y + ROW + MARGIN);
    let document = document.set("viewBox", (0, 0, width, height)).set("width", width).set("height", height);
    svg::save(path, &document).with_context(|| format!("cannot write {}", path.display()))
}

/// At most eight round times.
fn ticks(end: f64) -> impl Iterator<Item = f64> {
    let steps = [1.0, 2.0, 5.0, 10.0, 20.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0, 3600.0];
    let step = steps.into_iter().find(|step| end / step < 8.0).unwrap_or((end / 8.0 / 3600.0).ceil() * 3600.0);
    (0..=8).map(move |index| f64::from(index) * step).filter(move |tick| *tick <= end)
}

fn text(content: &str, x: f64, y: f64) -> Text {
    Text::new(plain(content)).set("x", x).set("y", y + 14.0)
}

fn bar(stretch: Stretch, x: f64, y: f64, width: f64) -> Rectangle {
    Rectangle::new()
        .set("x", x)
        .set("y", y + 3.0)
        .set("width", width.max(1.0))
        .set("height", ROW - 6.0)
        .set("fill", colour(stretch))
}
