//! A job's spec, checked and turned into a graph with DRFT's steps and priorities.

use std::{cmp::Reverse, ops::Range, time::Duration};

use foldhash::HashMap;
use petgraph::{algo, graph::DiGraph};

use super::template::{self, Traits};
use crate::api::{
    DEFAULT_LAMBDA, FaultTolerantJob, JobSpec, JobStatus, Placement, TaskSpec, TaskStatus, limits, names::is_dns_label,
};
use crate::policy::drft;

/// The least that a finished task takes in the status, besides its name.
const ENTRY_BYTES: usize = 85;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid {
    #[error("task {task} {problem}")]
    Task { task: String, problem: String },
    #[error("tasks depend on each other in a cycle: {0}")]
    Cycle(String),
    #[error("the job's status does not match its tasks, so something other than Evenkeel has written it")]
    ForeignStatus,
    #[error("parallelism must be from 1 to {}", limits::PARALLELISM)]
    Parallelism,
    #[error("lambda cannot be negative")]
    Lambda,
    #[error("the job must have from 1 to {} entries in tasks", limits::TASKS)]
    Entries,
    #[error("the job has {0} tasks after fan-out, and the limit is {limit}", limit = limits::INSTANCES)]
    TooManyTasks(usize),
    #[error("the job and its status need {0} KiB, and the limit is {limit} KiB: split it", limit = limits::FIXED_BYTES / 1024)]
    TooLarge(usize),
}

/// Everything about a job that cannot change once it exists.
#[derive(Clone, Debug)]
pub struct Pipeline {
    /// In the order of the spec.
    pub tasks: Vec<TaskPlan>,
    /// Indexes into `tasks`, parents before children.
    pub by_dependency: Vec<usize>,
    /// Indexes into `tasks`, in the order in which ready ones start.
    pub by_urgency: Vec<usize>,
    pub deepest_step: usize,
    /// The size of the job's metadata and spec as JSON.
    pub own_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct TaskPlan {
    pub spec: TaskSpec,
    /// Through `dependsOn` or an input.
    pub parents: Vec<usize>,
    /// The task of each input.
    pub sources: Vec<usize>,
    /// Its entries in the status: one, or one for each item.
    pub entries: Range<usize>,
    /// The longest path from here to an exit task.
    pub step: usize,
    /// Its place in [`Pipeline::by_urgency`].
    pub urgency: usize,
    pub traits: Traits,
}

impl TaskPlan {
    pub fn expected_duration(&self) -> Option<Duration> {
        self.spec.expected_duration.map(|span| span.get()).filter(|duration| !duration.is_zero())
    }
}

impl Pipeline {
    pub fn compile(job: &FaultTolerantJob) -> Result<Self, Invalid> {
        let own_bytes = serde_json::to_vec(&(&job.metadata, &job.spec)).map_or(0, |json| json.len());
        // Its metadata can grow, which must not fail a job that is already running.
        if job.status.as_ref().is_none_or(|status| status.tasks.is_empty()) {
            check_size(&job.spec, own_bytes)?;
            for task in &job.spec.tasks {
                template::check_new_task(&job.spec, task)
                    .map_err(|problem| Invalid::Task { task: task.name.clone(), problem })?;
            }
        }
        let mut tasks = plan_tasks(&job.spec)?;
        let by_dependency = sort(&tasks)?;
        for &child in by_dependency.iter().rev() {
            for parent in tasks[child].parents.clone() {
                tasks[parent].step = tasks[parent].step.max(tasks[child].step + 1);
            }
        }

        let deepest_step = tasks.iter().map(|task| task.step).max().unwrap_or(0);
        let mut pipeline = Self { tasks, by_dependency, by_urgency: Vec::new(), deepest_step, own_bytes };
        pipeline.by_urgency = pipeline.order_for(job.spec.placement);
        pipeline.by_urgency.iter().enumerate().for_each(|(urgency, &index)| pipeline.tasks[index].urgency = urgency);
        Ok(pipeline)
    }

    /// The order in which ready tasks start.
    pub fn order_for(&self, placement: Placement) -> Vec<usize> {
        let duration = |index: usize| self.tasks[index].expected_duration().unwrap_or_default();
        let priority = |index: usize| {
            duration(index) + self.tasks[index].parents.iter().map(|&parent| duration(parent)).max().unwrap_or_default()
        };
        let mut order = Vec::from_iter(0..self.tasks.len());
        match placement {
            // The largest entry of the pheromone matrix belongs to the shortest task.
            Placement::AntColony => order.sort_by_key(|&index| duration(index)),
            _ => order.sort_by_cached_key(|&index| Reverse((self.tasks[index].step, priority(index)))),
        }
        order
    }

    /// The share of a task that its backup does ahead if it is idempotent. `safety` is that of the primary's node.
    pub fn backup_level(&self, job: &JobSpec, task: &TaskPlan, safety: f64) -> f64 {
        let by_rule = drft::backup_level(job.lambda.unwrap_or(DEFAULT_LAMBDA), safety, task.step, self.deepest_step);
        (task.spec.backup_level.unwrap_or(by_rule) * 1000.0).round() / 1000.0
    }

    /// Decisions find a task's entries by position, and an attempt by its number.
    pub fn check_status(&self, status: Option<&JobStatus>) -> Result<&Self, Invalid> {
        let entries = status.map_or(&[][..], |status| &status.tasks);
        let expected = self.tasks.iter().flat_map(|task| task.entries.clone().map(|_| &task.spec.name));
        let is_sound = |task: &TaskStatus| {
            task.live.is_sorted_by(|a, b| a.number < b.number) && task.live.iter().all(|a| a.number <= task.attempts)
        };
        let matches = entries.iter().map(|entry| &entry.name).eq(expected) && entries.iter().all(is_sound);
        if matches || entries.is_empty() { Ok(self) } else { Err(Invalid::ForeignStatus) }
    }

    /// The task to which an entry of the status belongs.
    pub fn task_of(&self, entry: usize) -> &TaskPlan {
        &self.tasks[self.tasks.partition_point(|task| task.entries.end <= entry)]
    }
}

fn entry_count(task: &TaskSpec) -> usize {
    task.items.as_ref().map_or(1, Vec::len)
}

fn check_size(spec: &JobSpec, own_bytes: usize) -> Result<(), Invalid> {
    let entries: usize = spec.tasks.iter().map(entry_count).sum();
    let bytes = own_bytes + spec.tasks.iter().map(|t| entry_count(t) * (ENTRY_BYTES + t.name.len())).sum::<usize>();
    match entries {
        _ if !(1..=limits::TASKS).contains(&spec.tasks.len()) => Err(Invalid::Entries),
        _ if spec.lambda.is_some_and(|lambda| lambda < 0.0) => Err(Invalid::Lambda),
        _ if spec.parallelism.is_some_and(|most| !(1..=limits::PARALLELISM).contains(&most)) => {
            Err(Invalid::Parallelism)
        }
        _ if entries > limits::INSTANCES => Err(Invalid::TooManyTasks(entries)),
        _ if bytes > limits::FIXED_BYTES => Err(Invalid::TooLarge(bytes.div_ceil(1024))),
        _ => Ok(()),
    }
}

fn plan_tasks(spec: &JobSpec) -> Result<Vec<TaskPlan>, Invalid> {
    let invalid = |task: &TaskSpec, problem: String| Invalid::Task { task: task.name.clone(), problem };
    let mut indexes = HashMap::default();
    for (index, task) in spec.tasks.iter().enumerate() {
        if indexes.insert(task.name.as_str(), index).is_some() {
            return Err(invalid(task, "is defined twice".into()));
        }
    }

    let mut entries = 0..0;
    let plan = |task: &TaskSpec| {
        let find = |name: &String| {
            indexes.get(name.as_str()).copied().ok_or_else(|| format!("depends on {name:?}, which does not exist"))
        };
        check_task(task)?;
        let sources: Vec<_> = task.inputs.iter().map(|input| find(&input.task)).collect::<Result<_, _>>()?;
        let mut parents: Vec<_> = task.depends_on.iter().map(find).collect::<Result<_, _>>()?;
        parents.extend(&sources);
        parents.sort_unstable();
        parents.dedup();
        entries = entries.end..entries.end + entry_count(task);
        let traits = template::inspect(spec, task)?;
        Ok(TaskPlan { spec: task.clone(), parents, sources, entries: entries.clone(), step: 0, urgency: 0, traits })
    };
    let plans = spec.tasks.iter().map(plan);
    plans.zip(&spec.tasks).map(|(plan, task)| plan.map_err(|problem| invalid(task, problem))).collect()
}

fn check_task(task: &TaskSpec) -> Result<(), String> {
    if !is_dns_label(&task.name) {
        return Err("needs a name of at most 63 lower-case letters, digits and inner dashes".into());
    }
    if task.backup_level.is_some_and(|level| !(0.0..=1.0).contains(&level)) {
        return Err("has a backupLevel that is not from 0 to 1".into());
    }
    if task.data_megabytes.is_some_and(|megabytes| megabytes < 0.0) {
        return Err("has a negative dataMegabytes".into());
    }
    if task.retries > Some(limits::RETRIES) {
        return Err(format!("has more than {} retries", limits::RETRIES));
    }
    if task.command.first().is_none_or(String::is_empty) {
        return Err("has no command".into());
    }
    if task.items.as_ref().is_some_and(Vec::is_empty) {
        return Err("has an empty list of items".into());
    }
    match task.inputs.iter().find(|input| input.output.is_some() == input.attempt) {
        Some(input) => Err(format!("must give input {:?} either an output or `attempt: true`", input.name)),
        None => Ok(()),
    }
}

fn sort(tasks: &[TaskPlan]) -> Result<Vec<usize>, Invalid> {
    let mut graph = DiGraph::<(), ()>::new();
    let nodes: Vec<_> = tasks.iter().map(|_| graph.add_node(())).collect();
    for (child, task) in tasks.iter().enumerate() {
        graph.extend_with_edges(task.parents.iter().map(|&parent| (nodes[parent], nodes[child])));
    }
    // Components come children first, and one that holds an edge is a cycle.
    let components = algo::kosaraju_scc(&graph);
    if let Some(cycle) = components.iter().find(|nodes| nodes.len() > 1 || graph.contains_edge(nodes[0], nodes[0])) {
        let mut names: Vec<_> = cycle.iter().map(|node| tasks[node.index()].spec.name.as_str()).collect();
        names.sort_unstable();
        return Err(Invalid::Cycle(limits::clip(&names.join(", "))));
    }
    Ok(components.iter().rev().map(|nodes| nodes[0].index()).collect())
}
