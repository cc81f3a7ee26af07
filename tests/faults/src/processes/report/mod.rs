//! The HTML reports: a page for each seed, and an index. Each is one file, with no scripts.

mod timeline;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use crate::history::{Call, Fault, Micros};
use crate::verdict::{Check, Verdict};
use crate::workload::TABLES;

const EXAMPLES_PER_CHECK: usize = 5;

/// All the seeds so far.
#[derive(Default)]
pub struct Summary(Vec<Verdict>);

impl Summary {
    pub fn add(&mut self, verdict: Verdict) {
        self.0.insert(self.0.partition_point(|other| other.seed < verdict.seed), verdict);
    }

    pub fn passed(&self) -> bool {
        self.0.iter().all(Verdict::passed)
    }

    /// Writes `index.html` for people, and `summary.json` for programs.
    pub fn write(&self, dir: &Path) -> anyhow::Result<()> {
        let mut faults = BTreeMap::<_, usize>::new();
        for (kind, count) in self.0.iter().flat_map(|verdict| &verdict.faults) {
            *faults.entry(kind).or_default() += count;
        }
        let faults: Vec<_> = faults.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
        let seeds = self.0.iter().map(|verdict| {
            let Verdict { seed, answered, unanswered, findings, .. } = verdict;
            let numbers = [verdict.fault_count(), findings.checked, *answered, *unanswered, findings.violations.len()];
            let cells = [format!("<a href='seed-{seed}/report.html'>{seed}</a>"), badge(verdict.passed())];
            cells.into_iter().chain(numbers.map(|number| number.to_string())).collect()
        });
        let seeds = table(
            &["seed", "result", "faults", "checked operations", "answered requests", "unanswered", "violations"],
            seeds,
        );
        let body = format!("<p>{self}.</p><p>Faults: {}.</p>{seeds}", faults.join(", "));
        std::fs::write(dir.join("index.html"), page("Lockstep under faults", self.passed(), &body))?;
        Ok(std::fs::write(dir.join("summary.json"), serde_json::to_vec(&self.0)?)?)
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sum = |count: fn(&Verdict) -> usize| self.0.iter().map(count).sum::<usize>();
        let (checked, violations) = (sum(|it| it.findings.checked), sum(|it| it.findings.violations.len()));
        let (seeds, faults, requests) = (self.0.len(), sum(Verdict::fault_count), sum(|it| it.answered));
        write!(
            f,
            "{seeds} seeds, {faults} faults, {requests} answered requests, {checked} checked operations, {violations} violations"
        )
    }
}

pub fn seed_page(verdict: &Verdict, faults: &[Fault], calls: &[Call], healed: Micros) -> String {
    let checks = Check::ALL.into_iter().filter(|(check, _)| !Check::SIMULATED_ONLY.contains(check));
    let checks = checks.map(|(check, promise)| {
        let evidence: Vec<_> = verdict.findings.of(check).collect();
        let shown = evidence.iter().take(EXAMPLES_PER_CHECK).map(|text| format!("<pre>{}</pre>", escape(text)));
        let more = evidence.len().checked_sub(EXAMPLES_PER_CHECK + 1).map(|more| format!("and {} more", more + 1));
        vec![badge(evidence.is_empty()), promise.to_owned() + &shown.chain(more).collect::<String>()]
    });
    let latencies = TABLES.into_iter().map(|workload| {
        let (good, bad): (Vec<&Call>, Vec<_>) =
            calls.iter().filter(|it| it.workload == workload).partition(|it| it.succeeded());
        let mut micros: Vec<_> = good.iter().map(|call| call.end - call.start).collect();
        micros.sort_unstable();
        let percentile = |share: usize| match micros.get(micros.len().saturating_sub(1) * share / 100) {
            Some(&micros) => format!("{:.1}", micros as f64 / 1e3),
            None => String::new(),
        };
        [workload.to_owned(), good.len().to_string(), bad.len().to_string()]
            .into_iter()
            .chain([50, 99, 100].map(percentile))
            .collect()
    });
    let mut in_order: Vec<_> = faults.iter().collect();
    in_order.sort_by_key(|fault| fault.start);
    let seconds = |micros| format!("{:.2}", micros as f64 / 1e6);
    let listed =
        in_order.iter().map(|it| vec![seconds(it.start), seconds(it.end), it.kind.clone(), escape(&it.detail)]);
    let body = format!(
        "<p>{} faults, {} checked operations, {} violations. <a href='../index.html'>All seeds</a></p>{}\
         <div class=columns><div><h2>Checks</h2>{}<h2>Requests</h2>{}</div><div><h2>Faults</h2>{}</div></div>",
        faults.len(),
        verdict.findings.checked,
        verdict.findings.violations.len(),
        timeline::draw(faults, calls, healed),
        table(&[], checks),
        table(&["table", "answered", "unanswered", "median, ms", "p99, ms", "most, ms"], latencies),
        table(&["from, s", "to, s", "fault", "detail"], listed),
    );
    page(&format!("Seed {}", verdict.seed), verdict.passed(), &body)
}

fn page(title: &str, passed: bool, body: &str) -> String {
    let (style, badge) = (include_str!("style.css"), badge(passed));
    format!(
        "<!doctype html><html lang=en><meta charset=utf-8><title>{title}</title><style>{style}</style><h1>{title} {badge}</h1>{body}"
    )
}

fn badge(passed: bool) -> String {
    let word = if passed { "pass" } else { "fail" };
    format!("<b class={word}>{word}</b>")
}

fn table(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let headings: String = headings.iter().map(|heading| format!("<th>{heading}")).collect();
    let rows: String = rows.map(|cells| format!("<tr><td>{}", cells.join("<td>"))).collect();
    format!("<table><tr>{headings}{rows}</table>")
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}
