//! The leader's lines to shims: the orders for each, what each last said, and who has gone silent.

use std::time::{Duration, Instant};

use evenkeel_shim::protocol::{Activity, HEARTBEAT, Orders, Reply, Report, SILENCE};
use foldhash::{HashMap, HashSet};

use crate::{
    api::{JobStatus, Role},
    cluster::JobKey,
    model::Uid,
    policy::job::{Contact, Presence},
};

/// How long a new leader waits for a shim that an earlier one heard. It may have finished while nobody led, and its
/// kubelet, which retries every 10 s, may not have said so yet.
pub const FIRST_CONTACT: Duration = Duration::from_secs(12);
/// The most that [`FIRST_CONTACT`] is extended to while tokens cannot be verified. After a long outage of the API
/// server they have expired, and a kubelet can take two minutes to renew one.
const MAX_INITIAL_REPORT_TIMEOUT: Duration = Duration::from_secs(180);
/// How long after a shim's last report its node is probed. The answer must come within [`SILENCE`] of that report.
const PROBE_DELAY: Duration = Duration::from_millis(1500);
/// How long a shim may be silent on a node that answers probes before it is taken for hung.
const SLOW_SHIM_TIMEOUT: Duration = Duration::from_secs(60);
/// While no shim at all is heard, silence on more nodes than this is taken for our own deafness. On fewer it is
/// believed: a lone task has no other witness, and a false alarm costs only compute.
const BELIEVABLE_NODES: usize = 2;
/// How long the order to die is kept for a retired shim that is not heard.
const RETIRED_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
struct Line {
    job: JobKey,
    orders: Orders,
    /// The pod of the standby that the orders name.
    standby: Option<Uid>,
    /// Set while the attempt is live, and some leader has heard it.
    expected_on: Option<String>,
    retired: Option<Instant>,
    report: Option<(Report, Instant)>,
    /// When its node last answered a probe.
    node_responded_at: Option<Instant>,
    /// What the job was last woken for.
    announced: Presence,
}

#[derive(Clone, Debug)]
pub struct Desk {
    lines: HashMap<Uid, Line>,
    live: HashMap<JobKey, Vec<Uid>>,
    opened: Instant,
    /// From when a shim that only an earlier leader heard counts as silent.
    initial_report_deadline: Instant,
    /// Silence counts from no earlier than this.
    listening_since: Instant,
    last_tick: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refused {
    /// No job's status names the pod, or not yet.
    Unknown,
    Replayed,
}

impl Desk {
    pub fn new(now: Instant) -> Self {
        Self {
            lines: HashMap::default(),
            live: HashMap::default(),
            opened: now,
            initial_report_deadline: now + FIRST_CONTACT,
            listening_since: now,
            last_tick: now,
        }
    }

    /// Takes a report from an authenticated pod. Also returns its job, if the report holds news for it.
    pub fn hear(&mut self, pod: &Uid, report: Report, now: Instant) -> Result<(Reply, Option<JobKey>), Refused> {
        let line = self.lines.get_mut(pod).ok_or(Refused::Unknown)?;
        let old = line.report.as_ref().map(|(old, _)| old);
        if old.is_some_and(|old| report.beat <= old.beat) {
            return Err(Refused::Replayed);
        }
        let is_news = line.announced != Presence::Heard || old.is_none_or(|old| is_news(old, &report));
        (line.report, line.announced) = (Some((report, now)), Presence::Heard);
        line.node_responded_at = None;

        let line = &self.lines[pod];
        let standby = line.standby.as_ref().and_then(|standby| self.lines.get(standby)?.report.as_ref());
        let reply = Reply { orders: line.orders, door: standby.and_then(|(report, _)| report.door.clone()) };
        Ok((reply, (is_news && line.retired.is_none()).then(|| line.job.clone())))
    }

    /// Takes the orders from a status that has been committed. Attempts that it no longer lists are to die.
    pub fn publish(&mut self, job: &JobKey, status: &JobStatus, now: Instant) {
        let mut live = Vec::new();
        for task in &status.tasks {
            let standby = task.attempt(Role::Backup).and_then(|standby| standby.uid.as_deref()).map(Uid::from);
            for (attempt, uid) in task.live.iter().filter_map(|attempt| Some((attempt, attempt.uid.as_deref()?))) {
                let line = self.line(job, uid.into());
                line.orders = attempt.orders;
                line.standby = standby.clone().filter(|_| attempt.orders.standby.is_some());
                line.expected_on = attempt.node.clone().filter(|_| attempt.heard);
                live.push(uid.into());
            }
        }
        let still_live: HashSet<&Uid> = live.iter().collect();
        for uid in self.live.remove(job).into_iter().flatten().filter(|uid| !still_live.contains(uid)) {
            self.retire(job, uid, now);
        }
        if !live.is_empty() {
            self.live.insert(job.clone(), live);
        }
    }

    pub fn retire(&mut self, job: &JobKey, pod: Uid, now: Instant) {
        let line = self.line(job, pod);
        (line.orders, line.standby, line.expected_on, line.retired) = (Orders::DIE, None, None, Some(now));
    }

    /// For a job that was deleted. Nothing will succeed its primaries, so they are disarmed, and can use their whole
    /// grace period although their standbys go at once.
    pub fn close(&mut self, job: &JobKey, now: Instant) {
        for uid in self.live.remove(job).into_iter().flatten() {
            let line = self.line(job, uid);
            line.orders = Orders { sequence: line.orders.sequence.saturating_add(1), standby: None, ..line.orders };
            (line.standby, line.expected_on, line.retired) = (None, None, Some(now));
        }
    }

    pub fn contacts(&self, job: &JobKey, now: Instant) -> HashMap<Uid, Contact> {
        let lines = self.live.get(job).into_iter().flatten().filter_map(|uid| Some((uid, self.lines.get(uid)?)));
        let contact = |line: &Line| Contact {
            report: line.report.as_ref().map(|(report, _)| report.clone()),
            presence: self.presence(line, now),
            unheard_for: self.get_unheard_time(line, now),
        };
        let known = lines.filter(|(_, line)| line.report.is_some() || line.expected_on.is_some());
        known.map(|(uid, line)| (uid.clone(), contact(line))).collect()
    }

    /// Returns the pods whose report is overdue, and whose node has not answered a probe within [`HEARTBEAT`].
    pub fn list_overdue(&self, now: Instant) -> Vec<Uid> {
        let is_overdue = |line: &Line| {
            line.expected_on.is_some()
                && line.report.as_ref().is_none_or(|(report, _)| !has_ended(report))
                && (PROBE_DELAY..SLOW_SHIM_TIMEOUT).contains(&self.get_unheard_time(line, now))
                && line.node_responded_at.is_none_or(|at| now >= at + HEARTBEAT)
        };
        self.lines.iter().filter(|(_, line)| is_overdue(line)).map(|(uid, _)| uid.clone()).collect()
    }

    pub fn record_node_response(&mut self, pods: &[Uid], now: Instant) {
        for uid in pods {
            if let Some(line) = self.lines.get_mut(uid) {
                line.node_responded_at = Some(now);
            }
        }
    }

    /// A report came with a token that has expired or could not be reviewed, so any shim not heard yet may be alive.
    pub fn record_unverified_report(&mut self, now: Instant) {
        let deadline = (now + SILENCE).min(self.opened + MAX_INITIAL_REPORT_TIMEOUT);
        self.initial_report_deadline = self.initial_report_deadline.max(deadline);
    }

    /// Call several times a second. Returns the jobs of the shims whose presence has changed.
    pub fn tick(&mut self, now: Instant) -> HashSet<JobKey> {
        if self.was_stalled(now) || self.is_deaf(now) {
            self.listening_since = now;
        }
        self.last_tick = now;
        self.lines.retain(|_, line| {
            let (has_ended, heard) = line.report.as_ref().map(|(report, at)| (has_ended(report), *at)).unzip();
            let lifetime = if has_ended == Some(true) { SILENCE } else { RETIRED_LIFETIME };
            line.retired.is_none_or(|retired| now < heard.unwrap_or(retired).max(retired) + lifetime)
        });

        let live = self.lines.iter().filter(|(_, line)| line.retired.is_none());
        let presences = live.map(|(uid, line)| (uid, self.presence(line, now), line.announced));
        let changed: Vec<_> =
            presences.filter(|(_, new, old)| new != old).map(|(uid, new, _)| (uid.clone(), new)).collect();
        let announce = |(uid, presence)| {
            let line = self.lines.get_mut(&uid)?;
            line.announced = presence;
            Some(line.job.clone())
        };
        changed.into_iter().filter_map(announce).collect()
    }

    fn presence(&self, line: &Line, now: Instant) -> Presence {
        let silent_from = match &line.report {
            Some((_, at)) if now < *at + SILENCE => return Presence::Heard,
            Some(_) => self.listening_since + SILENCE,
            None if line.expected_on.is_some() => (self.listening_since + SILENCE).max(self.initial_report_deadline),
            None => return Presence::Doubtful,
        };
        if line.node_responded_at.is_some_and(|at| now < at + SILENCE) {
            return Presence::Slow;
        }
        if now < silent_from || self.was_stalled(now) { Presence::Doubtful } else { Presence::Silent }
    }

    fn get_unheard_time(&self, line: &Line, now: Instant) -> Duration {
        now.saturating_duration_since(line.report.as_ref().map_or(self.opened, |(_, at)| *at))
    }

    /// This process was frozen or starved, so reports may be waiting unread.
    fn was_stalled(&self, now: Instant) -> bool {
        now > self.last_tick + HEARTBEAT
    }

    fn is_deaf(&self, now: Instant) -> bool {
        if self.lines.values().any(|line| line.report.as_ref().is_some_and(|(_, at)| now < *at + 2 * HEARTBEAT)) {
            return false;
        }
        let missed =
            self.lines.values().filter(|line| line.report.as_ref().is_none_or(|(report, _)| !has_ended(report)));
        missed.filter_map(|line| line.expected_on.as_ref()).collect::<HashSet<_>>().len() > BELIEVABLE_NODES
    }

    fn line(&mut self, job: &JobKey, pod: Uid) -> &mut Line {
        self.lines.entry(pod).or_insert_with(|| Line {
            job: job.clone(),
            orders: Orders::default(),
            standby: None,
            expected_on: None,
            retired: None,
            report: None,
            node_responded_at: None,
            announced: Presence::Doubtful,
        })
    }
}

fn has_ended(report: &Report) -> bool {
    matches!(report.activity, Activity::Ended(_))
}

/// The status shows progress in tenths, so a smaller step changes nothing.
fn is_news(old: &Report, new: &Report) -> bool {
    let gist = |report: &Report| {
        (report.armed_by, report.standby_lost, report.primary, report.progress.map(|fraction| (fraction * 10.0) as i32))
    };
    old.activity != new.activity || gist(old) != gist(new)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Attempt, TaskStatus};

    /// Returns the first second at which a shim that only an earlier leader heard is silent. `on_tick` runs twice a second.
    fn get_silence_second(mut on_tick: impl FnMut(&mut Desk, Instant)) -> u64 {
        let start = Instant::now();
        let job = JobKey::default();
        let attempt = Attempt { uid: Some("pod".into()), node: Some("n".into()), heard: true, ..Attempt::default() };
        let tasks = vec![TaskStatus { live: vec![attempt], ..TaskStatus::default() }];
        let mut desk = Desk::new(start);
        desk.publish(&job, &JobStatus { tasks, ..JobStatus::default() }, start);
        let is_silent_at = |elapsed: &Duration| {
            desk.tick(start + *elapsed);
            on_tick(&mut desk, start + *elapsed);
            desk.contacts(&job, start + *elapsed)[&Uid::from("pod")].presence == Presence::Silent
        };
        (0..1000).map(|tick| tick * Duration::from_millis(500)).find(is_silent_at).unwrap().as_secs()
    }

    #[test]
    fn silence_is_deferred_for_a_bounded_time_by_unverified_tokens_or_a_responsive_node() {
        assert_eq!(get_silence_second(|_, _| {}), 12);
        assert_eq!(get_silence_second(Desk::record_unverified_report), 180);
        assert_eq!(get_silence_second(|desk, now| desk.record_node_response(&desk.list_overdue(now), now)), 62);
    }
}
