//! Gantt charts of attempts, for the terminal and as SVG.

mod picture;

use foldhash::HashMap;

pub use self::picture::save_svg;
use super::output::*;
use crate::{
    api::Outcome,
    sim::{AttemptSpan, Seconds},
};

const WIDTH: usize = 48;

#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Stretch {
    Starting,
    #[strum(to_string = "backup, waiting")]
    Waiting,
    #[strum(to_string = "backup, with work ahead")]
    Ahead,
    #[strum(to_string = "primary")]
    Running,
}

impl Stretch {
    const ALL: [Self; 4] = [Self::Starting, Self::Waiting, Self::Ahead, Self::Running];

    fn symbol(self) -> Cell {
        match self {
            Self::Starting => paint(FAINT, "·"),
            Self::Waiting => paint(FAINT, "░"),
            Self::Ahead => paint(BUSY, "▒"),
            Self::Running => paint(GOOD, "█"),
        }
    }
}

/// What the attempt was doing, and from when to when.
fn stretches(attempt: &AttemptSpan) -> impl Iterator<Item = (Stretch, Seconds, Seconds)> + use<> {
    let AttemptSpan { created, started, promoted, ended, standby, .. } = *attempt;
    let primary_from = if standby { promoted.unwrap_or(ended) } else { created };
    let started = started.unwrap_or(ended);
    let all = [
        (Stretch::Waiting, created, started.min(primary_from)),
        (Stretch::Ahead, started, primary_from),
        (Stretch::Starting, primary_from, started),
        (Stretch::Running, started.max(primary_from), ended),
    ];
    all.into_iter().filter(|(_, from, to)| from < to)
}

/// Tasks in the order of their first attempts, and each task's attempts together.
fn in_order(attempts: &[AttemptSpan]) -> Vec<&AttemptSpan> {
    let mut first = HashMap::<&str, (Seconds, usize)>::default();
    for (index, attempt) in attempts.iter().enumerate() {
        let (earliest, _) = first.entry(&attempt.task).or_insert((attempt.created, index));
        *earliest = earliest.min(attempt.created);
    }
    let mut ordered = Vec::from_iter(attempts);
    let key = |attempt: &AttemptSpan| (first[attempt.task.as_str()], attempt.number);
    ordered.sort_by(|a, b| key(a).partial_cmp(&key(b)).unwrap_or(std::cmp::Ordering::Equal));
    ordered
}

fn end_of(attempts: &[AttemptSpan]) -> Seconds {
    attempts.iter().map(|attempt| attempt.ended).fold(0.1, f64::max)
}

pub fn on_page(page: &mut Page, attempts: &[AttemptSpan]) {
    let end = end_of(attempts);
    page.header(&["TASK", "#", "NODE", &format!("0{:>1$}", duration(end), WIDTH - 1), "OUTCOME"]);
    for attempt in in_order(attempts) {
        let column = |time: Seconds| ((time / end * WIDTH as f64) as usize).min(WIDTH - 1);
        let mut line = [None; WIDTH];
        for (stretch, from, to) in stretches(attempt) {
            line[column(from)..=column(to)].fill(Some(stretch));
        }
        let line: Cell = line.into_iter().map(|stretch| stretch.map_or(" ".into(), Stretch::symbol)).collect();
        let outcome = match attempt.outcome {
            Some(outcome @ Outcome::Succeeded) => paint(GOOD, outcome),
            Some(outcome @ Outcome::Removed) => paint(FAINT, outcome),
            Some(outcome) => paint(BAD, outcome),
            None => "".into(),
        };
        page.row(cells![&attempt.task, attempt.number, &attempt.node, line, outcome]);
    }
    page.line("");
    page.line(
        Stretch::ALL
            .into_iter()
            .flat_map(|stretch| [stretch.symbol(), format!(" {stretch}   ").into()])
            .collect::<Cell>(),
    );
}
