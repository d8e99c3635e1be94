//! What the pod, the shim and the node prove about one attempt.

use std::time::Duration;

use evenkeel_shim::protocol::{Activity, Mode, Outputs, Report, Verdict, Wait, Witness};
use jiff::Timestamp;

use crate::{
    api::{Attempt, Stop, limits::clip},
    model::{Health, Main, Pod, TaskPod, Uid},
    policy::job::{Contact, Loss, NodeState, Observed, Presence, Refusal, effects::after},
};

/// How long a verdict waits for the kubelet to report why the container ended.
const KUBELET_STATUS_TIMEOUT: Duration = Duration::from_secs(15);
const PROBE_FAILURE: &str = "the kubelet stopped it after a failed liveness probe, startup probe or postStart hook";

/// How an attempt is known to have ended. None of its processes is running.
#[derive(Clone, Debug, PartialEq)]
pub enum End {
    Succeeded(Outputs),
    Failed(String),
    Lost(Loss),
}

#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    attempt: &'a Attempt,
    pub pod: Option<&'a Pod>,
    contact: Option<&'a Contact>,
    pub node: Option<&'a NodeState>,
    pub refusal: Option<&'a Refusal>,
    /// The pod's latest warning event.
    warning: Option<&'a String>,
    now: Timestamp,
}

impl<'a> Evidence<'a> {
    pub fn new(attempt: &'a Attempt, seen: &'a Observed) -> Self {
        let uid = attempt.uid.as_deref();
        Self {
            attempt,
            pod: seen.pods.get(attempt.pod.as_str()).map(|pod| &**pod).filter(|pod| Some(pod.uid.as_str()) == uid),
            contact: uid.and_then(|uid| seen.contacts.get(&Uid::from(uid))),
            node: attempt.node.as_deref().and_then(|node| seen.nodes.get(node)),
            refusal: seen.refusals.get(&attempt.pod).filter(|_| uid.is_none()),
            warning: uid.and_then(|uid| seen.pod_warnings.get(&Uid::from(uid))),
            now: seen.now,
        }
    }

    pub fn end(&self) -> Option<End> {
        if self.get_kubelet_status_deadline().is_some() {
            return None;
        }
        let verdict = self.verdict();
        match verdict.filter(|_| !self.was_told_by_hook()) {
            Some(Verdict::Succeeded(outputs)) => return Some(End::Succeeded(outputs.clone())),
            Some(Verdict::Failed(cause)) => return Some(End::Failed(cause.clone())),
            _ => {}
        }
        let kubelet_saw_it = self.facts().is_some_and(|facts| matches!(facts.main, Main::Ended(_)));
        let never_will_run =
            !self.attempt.may_have_run() && (self.is_evicted() || self.pod.is_some_and(|p| p.finished));
        if verdict.is_none() && !kubelet_saw_it && !never_will_run {
            let is_off = self.node.is_some_and(|node| node.out_of_service) && !self.is_heard();
            return is_off.then_some(End::Lost(Loss::NodeDown));
        }
        match self.facts().and_then(|facts| facts.own_fault.clone()) {
            Some(fault) => Some(End::Failed(fault)),
            None if self.is_evicted() => Some(End::Lost(Loss::Evicted)),
            None if kubelet_saw_it && self.may_have_failed_probe() => Some(End::Failed(PROBE_FAILURE.into())),
            // The shim is quicker than the kubelet, which may be about to say that the task overran its storage.
            None if !kubelet_saw_it && !never_will_run && self.is_heard() => None,
            None => Some(End::Lost(Loss::Killed)),
        }
    }

    /// While the meaning of the shim's verdict depends on the kubelet's status, returns how long to wait for that.
    pub fn get_kubelet_status_deadline(&self) -> Option<Timestamp> {
        let deadline = after(self.attempt.exited?, KUBELET_STATUS_TIMEOUT);
        (self.now < deadline && self.needs_kubelet_status()).then_some(deadline)
    }

    /// The latest report, however old.
    pub fn report(&self) -> Option<&'a Report> {
        self.contact?.report.as_ref()
    }

    pub fn fresh_report(&self) -> Option<&'a Report> {
        self.report().filter(|_| self.is_heard())
    }

    pub fn is_heard(&self) -> bool {
        self.contact.is_some_and(|contact| contact.presence == Presence::Heard)
    }

    pub fn is_silent(&self) -> bool {
        self.contact.is_some_and(|contact| contact.presence == Presence::Silent)
    }

    pub fn is_slow(&self) -> bool {
        self.contact.is_some_and(|contact| contact.presence == Presence::Slow)
    }

    /// When its shim last reported, or when this leader started. Unset while it is heard, or if it never was.
    pub fn get_silence_start(&self) -> Option<Timestamp> {
        self.now.checked_sub(self.contact.filter(|_| !self.is_heard())?.unheard_for).ok()
    }

    /// For a standby: what it says about its primary right now.
    pub fn witness(&self) -> Witness {
        self.fresh_report().map_or_default(|report| report.primary)
    }

    /// Whether its shim has started.
    pub fn is_up(&self) -> bool {
        self.attempt.node.is_some() && (self.attempt.heard || self.facts().is_some_and(|f| f.main == Main::Running))
    }

    /// Whether it has been asked to end.
    pub fn is_evicted(&self) -> bool {
        self.attempt.ending.is_some() || self.facts().is_some_and(|facts| facts.disrupted)
    }

    /// Whether Kubernetes has lost touch with its node, and we with it.
    pub fn is_unreachable(&self) -> bool {
        self.attempt.node.is_some()
            && !self.is_heard()
            && self.node.is_none_or(|node| node.health == Health::Unreachable)
    }

    /// Whether its pod was deleted from an unreachable node, which is when a Job would replace it.
    pub fn is_abandoned(&self) -> bool {
        self.attempt.ending.is_some() && self.attempt.stopping.is_none() && self.is_unreachable()
    }

    /// Whether it has yet to come up, on a node that looks dead.
    pub fn is_stranded(&self) -> bool {
        let looks_dead = self.node.is_none_or(|node| node.suspect || node.health != Health::Ready);
        self.attempt.node.is_some() && looks_dead && !self.is_up()
    }

    /// Whether it has a node whose kubelet has said nothing about it, or about any other new pod.
    pub fn is_ignored(&self) -> bool {
        self.node.is_some_and(|node| node.mute)
            && !self.is_up()
            && self.facts().is_some_and(|facts| !facts.acknowledged)
    }

    /// What the kubelet says keeps its pod from starting.
    pub fn obstacle(&self) -> Option<&'a String> {
        if let Main::Waiting(obstacle) = &self.facts()?.main { obstacle.as_ref() } else { None }
    }

    /// For a pod that has not started: the cause, as far as it is known.
    pub fn describe_startup(&self) -> String {
        let Some(pod) = self.pod else {
            return self.refusal.map_or("creating its pod".into(), |refusal| clip(&refusal.message));
        };
        if pod.node.is_none() {
            let cause = pod.unschedulable.as_ref().or_else(|| self.facts()?.scheduling_error.as_ref());
            return cause.map_or("waiting for a node".into(), |cause| clip(cause));
        }
        self.obstacle().or(self.warning).map_or("starting its pod".into(), |cause| clip(cause))
    }

    /// For a primary: why it is not simply running.
    pub fn hindrance(&self) -> Option<String> {
        let attempt = self.attempt;
        let text = match attempt.stopping {
            Some(Stop::Suspended) => "stopping, as the job is suspended",
            Some(_) => "stopping, as its time is up",
            _ if self.get_kubelet_status_deadline().is_some() => "exited, and the kubelet has yet to report why",
            _ if self.is_slow() => "no heartbeat, but its node answers, so it is probably starved of CPU",
            _ if attempt.may_have_run() && (self.is_silent() || self.is_unreachable()) => {
                "its pod is silent, and is not replaced until it is known to have stopped or Kubernetes deletes it"
            }
            _ if attempt.ending.is_some() => "its pod is terminating",
            _ if attempt.paused && attempt.armed_by.is_some() => "paused, as its standby grants no permit",
            _ if attempt.started.is_some() => return None,
            _ if attempt.wait != Wait::Nothing => "waiting for the lost primary's permit to run out",
            _ => return Some(self.describe_startup()),
        };
        Some(text.into())
    }

    fn facts(&self) -> Option<&'a TaskPod> {
        self.pod?.task.as_deref()
    }

    /// A shim that was never ordered to run has no result to report, whatever its pod says.
    fn verdict(&self) -> Option<&'a Verdict> {
        self.get_reported_verdict()
            .map(|verdict| if self.attempt.may_have_run() { verdict } else { &Verdict::Terminated })
    }

    fn get_reported_verdict(&self) -> Option<&'a Verdict> {
        match (self.report().map(|report| &report.activity), self.facts().map(|facts| &facts.main)) {
            (Some(Activity::Ended(verdict)), _) => Some(verdict),
            (_, Some(Main::Ended(ending))) => ending.verdict.as_ref(),
            _ => None,
        }
    }

    /// Whether the verdict is the one that a failed probe causes. An eviction by the kubelet causes the same.
    fn may_have_failed_probe(&self) -> bool {
        let probe_stop = self.facts().and_then(|facts| facts.probe_stop);
        probe_stop.zip(self.get_reported_verdict()).is_some_and(|(probe_stop, verdict)| probe_stop.matches(verdict))
    }

    /// Whether the verdict would mean something else if the kubelet went on to report an eviction.
    fn needs_kubelet_status(&self) -> bool {
        let Some((facts, verdict)) = self.facts().zip(self.get_reported_verdict()) else { return false };
        let is_ambiguous = self.may_have_failed_probe() || (facts.has_unwrapped_hook && !verdict.is_interrupted());
        is_ambiguous && !facts.is_status_final && !self.is_evicted()
    }

    /// A preStop hook that the shim does not run itself can end the task before the shim gets any signal.
    fn was_told_by_hook(&self) -> bool {
        let Some((pod, facts)) = self.pod.zip(self.facts()).filter(|(_, facts)| facts.has_unwrapped_hook) else {
            return false;
        };
        // An eviction by the kubelet deletes nothing.
        if facts.disrupted && pod.deleted.is_none() {
            return true;
        }
        let told = pod.deleted.or(self.attempt.ending);
        match &facts.main {
            Main::Ended(ending) => {
                told.is_some_and(|told| ending.at.is_none_or(|at| at.as_second() >= told.as_second()))
            }
            _ => told.is_some(),
        }
    }
}

/// Copies into the status what must outlast this leader.
pub fn record(attempt: &mut Attempt, seen: &Observed) {
    if attempt.uid.is_none() {
        attempt.uid = seen.pods.get(attempt.pod.as_str()).map(|pod| pod.uid.as_str().into());
    }
    let before = attempt.clone();
    let evidence = Evidence::new(&before, seen);
    if let Some(node) = evidence.pod.and_then(|pod| pod.node.as_deref()).filter(|_| before.node.is_none()) {
        (attempt.node, attempt.scheduled) = (Some(node.into()), Some(seen.now));
    }
    // A phase proves nothing, but nobody will delete a pod that the kubelet has written off, so it counts as deleted.
    let written_off = evidence.facts().is_some_and(|facts| !matches!(facts.main, Main::Ended(_)));
    if before.uid.is_some() && evidence.pod.is_none_or(|pod| pod.deleted.is_some() || (pod.finished && written_off)) {
        attempt.ending.get_or_insert(seen.now);
    }

    if evidence.needs_kubelet_status() {
        attempt.exited.get_or_insert(seen.now);
    }

    let has_started = match (evidence.report(), evidence.verdict()) {
        (_, Some(Verdict::Succeeded(_) | Verdict::Failed(_))) => true,
        (Some(report), _) => matches!(report.activity, Activity::Running | Activity::Paused),
        // Where reports are blocked, orders that need no wait take effect at once.
        (None, _) => !before.heard && matches!(before.orders.mode, Mode::Run(Wait::Nothing) | Mode::Ahead(_)),
    };
    if has_started && before.may_have_run() {
        attempt.started.get_or_insert(seen.now);
    }
    let Some(report) = evidence.report() else { return };
    attempt.heard = true;
    attempt.paused = report.activity == Activity::Paused;
    // An arming by any standby but the one in the current orders is from before a disarming.
    if report.armed_by.is_some() && report.armed_by == before.orders.standby {
        attempt.armed_by = report.armed_by;
    }
    let precision = if attempt.paused { 100.0 } else { 10.0 };
    if let Some(fraction) = report.progress.filter(|fraction| (0.0..=1.0).contains(fraction)) {
        attempt.progress = Some((fraction * precision + 1e-9).floor() / precision);
    }
}
