//! Makes a new table's definition from surveys of its files, or checks the flags against an existing table.

use anyhow::{Context, Result, anyhow, bail, ensure};
use lockstep_model::{Analyzer, ColumnSpec, ColumnType, IndexKindSpec, IndexSpec, TableSpec, nearest_hint, quoted};

use super::LoadArgs;
use super::evidence::Types;
use super::survey::Survey;
use crate::commands::definition::{default_index_name, is_alike};
use crate::output::note;
use crate::spelling::find_name;

/// The columns that are taken for the key when none is named.
pub const USUAL_KEYS: [&str; 2] = ["id", "_id"];

/// `exported` is the definition that an export carried; the flags override it.
pub fn new_table(args: &LoadArgs, surveys: &[Survey], exported: Option<TableSpec>) -> Result<TableSpec> {
    let mut found: Vec<(&str, Types)> = Vec::new();
    for survey in surveys {
        for column in survey.columns.iter().filter(|column| !args.is_marker(&column.name)) {
            let types = column.types(survey.style(column, args.style()));
            match found.iter_mut().find(|(name, _)| *name == column.name) {
                Some((_, earlier)) => *earlier = earlier.and(types),
                None => found.push((&column.name, types)),
            }
        }
    }
    if let Some(broken) = surveys.iter().find_map(|survey| survey.first_broken.as_ref()) {
        // A broken record may hide a column's only values, and a wrong guess at its type would outlive the correction.
        let must_guess = args.rejects.is_none() && found.iter().any(|(_, types)| types.is_guess());
        ensure!(
            !found.is_empty() && !must_guess,
            "{broken} (0 rows written, since it may decide a column's type; correct it and load again)"
        );
    }
    ensure!(!found.is_empty(), "{} has no rows to infer a table from", surveys[0].file);
    let names = || found.iter().map(|&(name, _)| name);
    let mut spec = exported.unwrap_or_default();
    // The new cluster may have fewer nodes, and the files fewer columns.
    spec.replicas = args.replicas;
    spec.indexes.retain(|index| names().any(|name| name == index.column));
    spec.shards = args.shards.or(spec.shards);
    spec.max_shard_bytes = args.max_shard_bytes.or(spec.max_shard_bytes);
    spec.expires.take_if(|expires| names().all(|name| name != expires));
    spec.expires = args.expires.as_ref().map(|name| resolve("--expires", name, names())).transpose()?.or(spec.expires);
    if !args.key.is_empty() {
        (spec.key, spec.shard_by) = (resolve_all("--key", &args.key, names())?, None);
    } else if spec.key.is_empty() {
        let usual = USUAL_KEYS.iter().find_map(|key| resolve("--key", key, names()).ok());
        spec.key = vec![usual.with_context(|| format!("name the key with --key; {}", listed(names())))?];
    }
    if !args.shard_by.is_empty() {
        spec.shard_by = Some(resolve_all("--shard-by", &args.shard_by, names())?);
    }
    spec.sequence = args.sequence().map(|name| resolve("--sequence", name, names())).transpose()?.or(spec.sequence);
    let vectors = resolve_all("--vector", &args.vector, names())?;
    let stated = args.types.iter().map(|column| Ok((resolve("--type", &column.name, names())?, column.ty)));
    let stated = stated.collect::<Result<Vec<_>>>()?;
    let texts: Vec<_> =
        args.text.iter().chain(&args.search).filter_map(|name| resolve("--text", name, names()).ok()).collect();

    spec.columns.clear();
    for &(name, types) in &found {
        let evidence = || surveys.iter().flat_map(|survey| &survey.columns).filter(|column| column.name == name);
        let is_sequence = spec.sequence.as_deref() == Some(name);
        let inferred = types.best(is_sequence || spec.key.iter().any(|key| key == name));
        let ty = match stated.iter().find(|(stated, _)| stated == name) {
            Some(&(_, ty)) => ty,
            None if vectors.iter().any(|vector| vector == name) && inferred.dimensions().is_none() => {
                let dimensions = evidence().find_map(|column| column.dimensions);
                let advice = || {
                    format!(
                        "the first value of {0} is not a list of numbers; pass --type '{name}=vector(N)'",
                        quoted(name)
                    )
                };
                ColumnType::Vector { dimensions: dimensions.with_context(advice)? }
            }
            None if spec.expires.as_deref() == Some(name) => ColumnType::Timestamp,
            None if is_sequence && inferred == ColumnType::String => ColumnType::Timestamp,
            None if texts.iter().any(|text| text == name) && inferred != ColumnType::StringList => ColumnType::String,
            None => {
                if let (ColumnType::String, Some(why)) = (inferred, evidence().find_map(|column| column.surprise())) {
                    note(format!("column {} is a string, since {why}; --type or --null changes that", quoted(name)));
                }
                inferred
            }
        };
        let advice = "leave it out with --ignore, or name it with --rename OLD=NEW";
        ensure!(name == "_id" || !name.starts_with('_'), "the name {} is reserved; {advice}", quoted(name));
        spec.columns.push(ColumnSpec { name: name.to_owned(), ty });
    }
    let wanted = missing_indexes(args, &spec)?;
    spec.indexes.extend(wanted);
    Ok(spec)
}

/// Refuses flags that say something else than the table does.
pub fn check_existing(args: &LoadArgs, spec: &TableSpec) -> Result<()> {
    let names = || spec.columns.iter().map(|column| column.name.as_str());
    let differs = |what: String| {
        anyhow!("table {} exists, and {what}; drop the flag, or load into a new table", quoted(&args.table))
    };
    if !args.key.is_empty() && resolve_all("--key", &args.key, names())? != spec.key {
        return Err(differs(format!("its key is {}", spec.key.join(","))));
    }
    if args
        .sequence()
        .is_some_and(|name| resolve("--sequence", name, names()).ok() != spec.sequence || spec.sequence.is_none())
    {
        return Err(differs(
            spec.sequence.as_ref().map_or("has no sequence".into(), |name| format!("its sequence is {name}")),
        ));
    }
    if let Some(name) = &args.expires
        && Some(resolve("--expires", name, names())?) != spec.expires
    {
        return Err(differs(
            spec.expires.as_ref().map_or("its rows do not expire".into(), |name| format!("its rows expire by {name}")),
        ));
    }
    for stated in &args.types {
        let name = resolve("--type", &stated.name, names())?;
        if let Some(column) = spec.columns.iter().find(|column| column.name == name && column.ty != stated.ty) {
            return Err(differs(format!("its column {} is {}", quoted(&name), column.ty)));
        }
    }
    Ok(())
}

/// The indexes that `--search`, `--text` and `--vector` ask for and `spec` lacks.
pub fn missing_indexes(args: &LoadArgs, spec: &TableSpec) -> Result<Vec<IndexSpec>> {
    let names = || spec.columns.iter().map(|column| column.name.as_str());
    let natural = IndexKindSpec::Text { analyzer: Some(Analyzer::Natural { language: args.language }) };
    let searches = args.search.iter().map(|name| ("--search", name, natural));
    let texts = args.text.iter().map(|name| ("--text", name, IndexKindSpec::Text { analyzer: args.analyzer }));
    let vectors = args.vector.iter().map(|name| ("--vector", name, IndexKindSpec::Vector { metric: args.metric }));
    let mut missing: Vec<IndexSpec> = Vec::new();
    for (flag, name, kind) in searches.chain(texts).chain(vectors) {
        let (column, path) = match (resolve(flag, name, names()), name.split_once('.')) {
            // The older flags take brackets for a part of a key, as the API's `path` does.
            (Err(_), Some((column, path))) if flag == "--search" && path.contains('[') => {
                (resolve(flag, column, names())?, IndexSpec::path_of(None, Some(path.to_owned()))?)
            }
            (Err(_), Some((column, path))) => {
                (resolve(flag, column, names())?, IndexSpec::path_of(Some(path.to_owned()), None)?)
            }
            (column, _) => (column?, None),
        };
        let existing = || spec.indexes.iter().chain(&missing);
        let alike = existing().find(|index| is_alike(index, &column, path.as_deref(), kind));
        if let Some(other) = alike.filter(|index| kind == natural && index.kind != kind) {
            bail!(
                "{flag}: {} has the text index {}, with another analyzer or language; drop it with `lockstep index drop`",
                quoted(name),
                quoted(&other.name)
            );
        }
        if alike.is_none() {
            let name = default_index_name(&column, path.as_deref(), &existing().collect::<Vec<_>>());
            missing.push(IndexSpec { name, column, path, kind });
        }
    }
    Ok(missing)
}

fn resolve<'a>(flag: &str, name: &str, mut known: impl Iterator<Item = &'a str> + Clone) -> Result<String> {
    match find_name(name, known.clone()) {
        Some(index) => Ok(known.nth(index).unwrap_or_default().to_owned()),
        None => {
            bail!("{flag}: there is no column {}; {}{}", quoted(name), listed(known.clone()), nearest_hint(name, known))
        }
    }
}

fn resolve_all<'a>(flag: &str, names: &[String], known: impl Iterator<Item = &'a str> + Clone) -> Result<Vec<String>> {
    names.iter().map(|name| resolve(flag, name.trim(), known.clone())).collect()
}

fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
    format!("the columns are {}", names.take(40).map(quoted).collect::<Vec<_>>().join(", "))
}
