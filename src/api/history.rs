//! A finished attempt, as one line of a task's history: `2 Succeeded node=w3 standby=0.4 promoted=9.1 ended=30`.

use std::{fmt, str::FromStr};

use evenkeel_shim::protocol::AttemptNumber;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PastAttempt {
    pub number: AttemptNumber,
    pub outcome: Outcome,
    pub node: Option<String>,
    /// Whether it was created as a backup.
    pub standby: bool,
    pub created: Offset,
    pub started: Option<Offset>,
    pub promoted: Option<Offset>,
    pub ended: Offset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display, strum::EnumString)]
pub enum Outcome {
    Succeeded,
    /// By the task's own fault.
    Failed,
    /// To a dead node, an eviction or a deletion.
    Lost,
    /// By the controller, which no longer needed it.
    Removed,
}

/// Tenths of a second since the job's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Offset(i64);

impl Offset {
    pub fn between(start: Timestamp, then: Timestamp) -> Self {
        Self((then.as_millisecond() - start.as_millisecond()) / 100)
    }

    pub fn seconds(self) -> f64 {
        self.0 as f64 / 10.0
    }
}

impl fmt::Display for PastAttempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.number, self.outcome)?;
        if let Some(node) = &self.node {
            write!(f, " node={node}")?;
        }
        let times = [
            (if self.standby { "standby" } else { "created" }, Some(self.created)),
            ("started", self.started),
            ("promoted", self.promoted),
            ("ended", Some(self.ended)),
        ];
        times.iter().try_for_each(|(name, time)| time.map_or(Ok(()), |time| write!(f, " {name}={}", time.seconds())))
    }
}

impl FromStr for PastAttempt {
    type Err = String;

    fn from_str(line: &str) -> Result<Self, String> {
        let field = |name: &str| line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        let time = |name| field(name)?.parse().ok().map(|seconds: f64| Offset((seconds * 10.0).round() as i64));
        let mut words = line.split(' ');
        let mut parse = || {
            Some(Self {
                number: words.next()?.parse().ok()?,
                outcome: words.next()?.parse().ok()?,
                node: field("node").map(str::to_owned),
                standby: field("standby").is_some(),
                created: time("created").or(time("standby"))?,
                started: time("started"),
                promoted: time("promoted"),
                ended: time("ended")?,
            })
        };
        parse().ok_or_else(|| format!("{line:?} is not a line of a task's history"))
    }
}

impl TryFrom<String> for PastAttempt {
    type Error = String;

    fn try_from(line: String) -> Result<Self, String> {
        line.parse()
    }
}

impl From<PastAttempt> for String {
    fn from(attempt: PastAttempt) -> Self {
        attempt.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn stored_lines_read_back_unchanged() {
        for line in ["2 Succeeded node=w.3 standby=0.4 started=1 promoted=9.1 ended=30", "1 Lost created=0 ended=7"] {
            assert_eq!(line.parse::<PastAttempt>().unwrap().to_string(), line);
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn any_line_is_refused_or_survives_a_round_trip(
            line in "[0-9]{0,2} (Lost|x) ((node|created|standby|ended)=(-?[0-9.]{0,4}|NaN|é) ?){0,4}"
        ) {
            if let Ok(attempt) = line.parse::<PastAttempt>() {
                prop_assert_eq!(attempt.to_string().parse(), Ok(attempt));
            }
        }
    }
}
