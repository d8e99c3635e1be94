//! Reads Kubernetes objects from files, as people write them and as `kubectl get` prints them.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::api::{
    FaultTolerantJob,
    names::{JOB_API_VERSION, JOB_KIND, is_dns_label},
};

/// The kinds that are read.
pub const KINDS: [&str; 5] = ["Node", "Pod", "Deployment", JOB_KIND, "List"];

pub struct Object {
    /// The file, the position in it, and the object's kind and name.
    pub place: String,
    pub kind: String,
    pub value: Value,
}

impl Object {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(&self.value).with_context(|| self.place.clone())
    }

    /// Refuses fields that the API server would.
    pub fn job(&self) -> Result<FaultTolerantJob> {
        if self.value["apiVersion"] != JOB_API_VERSION {
            bail!("{}: apiVersion must be {JOB_API_VERSION}", self.place);
        }
        let job = strictly::<FaultTolerantJob>(&self.value).map_err(|problem| anyhow!("{}: {problem}", self.place))?;
        match &job.metadata.name {
            Some(name) if name.len() > 63 => bail!("{}: a job's name can have at most 63 characters", self.place),
            Some(name) if !name.split('.').all(is_dns_label) => {
                bail!(
                    "{}: a job's name can have only lower-case letters, digits, and inner dashes and dots",
                    self.place
                )
            }
            None if job.metadata.generate_name.is_none() => bail!("{}: the job has no name", self.place),
            _ => Ok(job),
        }
    }
}

/// Fails on the first field that is wrong or unknown, with its path.
pub fn strictly<T: DeserializeOwned>(value: &Value) -> Result<T, String> {
    let mut unknown = Vec::new();
    let mut note = |path: serde_ignored::Path<'_>| unknown.push(path.to_string().replace(".?", ""));
    let parsed = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(value, &mut note));
    // A misspelt field often shows as a missing one too, and the misspelling is the better clue.
    match unknown.iter().find(|path| !["apiVersion", "kind"].contains(&path.as_str())) {
        Some(path) => Err(format!("unknown field {path:?}")),
        None => parsed.map_err(|error| error.to_string()),
    }
}

/// A folder stands for its YAML and JSON files, and `-` for standard input.
pub fn read(paths: &[PathBuf]) -> Result<Vec<Object>> {
    let mut objects = Vec::new();
    for path in paths {
        for file in files_of(path).with_context(|| path.display().to_string())? {
            let documents = documents(&file).with_context(|| file.display().to_string())?;
            for (document, number) in documents.into_iter().zip(1..) {
                flatten(document, &format!("{}, document {number}", file.display()), None, &mut objects)?;
            }
        }
    }
    Ok(objects)
}

fn files_of(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files: Vec<_> = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    files.retain(|file| {
        file.extension().is_some_and(|ending| ["yaml", "yml", "json"].iter().any(|known| ending == *known))
    });
    files.sort();
    Ok(files)
}

fn documents(file: &Path) -> Result<Vec<Value>> {
    let mut bytes = Vec::new();
    if file == "-" {
        io::Read::read_to_end(&mut io::stdin(), &mut bytes).map(drop)?
    } else {
        bytes = fs::read(file)?
    }
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    if is_damaged {
        bail!("line {} is not UTF-8", text.lines().position(|line| line.contains('\u{fffd}')).unwrap_or(0) + 1);
    }
    // Like kubectl, take a file that starts as JSON does for JSON, which is many times quicker to read.
    if text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'))
        && let Ok(documents) = serde_json::Deserializer::from_str(&text).into_iter().collect()
    {
        return Ok(documents);
    }
    // The default budget is too small for a large cluster. Aliases have limits of their own.
    let options = serde_saphyr::options! { budget: None, with_snippet: false, legacy_octal_numbers: true };
    serde_saphyr::from_multiple_with_options(&text, options).map_err(|error| anyhow!("{error}"))
}

/// `implied` is the kind of the items of a typed list, such as a NodeList, which do not state their own.
fn flatten(mut value: Value, place: &str, implied: Option<&str>, objects: &mut Vec<Object>) -> Result<()> {
    if value.is_null() {
        return Ok(());
    }
    let Some(kind) = value["kind"].as_str().or(implied).map(str::to_owned) else {
        bail!("{place}: this is not a Kubernetes object, as it has no kind");
    };
    // Other kinds are skipped, so a slip in one of these must not pass for another kind.
    let letters: String = kind.chars().filter(char::is_ascii_alphabetic).collect();
    let is_ours = value["apiVersion"] == JOB_API_VERSION && !kind.ends_with("List");
    let meant = KINDS.into_iter().find(|known| known.eq_ignore_ascii_case(&letters)).or(is_ours.then_some(JOB_KIND));
    if let Some(meant) = meant.filter(|meant| *meant != kind) {
        bail!("{place}: the kind {kind:?} should be {meant}");
    }
    if let Some((item_kind, Value::Array(items))) =
        kind.strip_suffix("List").zip(value.get_mut("items").map(Value::take))
    {
        let item_kind = Some(item_kind).filter(|kind| !kind.is_empty());
        let each = |(item, number)| flatten(item, &format!("{place}, item {number}"), item_kind, objects);
        return items.into_iter().zip(1..).try_for_each(each);
    }
    drop_nulls(&mut value);
    let place = format!("{place} ({kind} {})", value["metadata"]["name"].as_str().unwrap_or("without a name"));
    objects.push(Object { place, kind, value });
    Ok(())
}

/// Kubernetes takes a field that is left empty for one that is missing.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.retain(|_, field| {
            drop_nulls(field);
            !field.is_null()
        }),
        Value::Array(entries) => entries.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
