//! Draws the faults, and below them the latency of each node's requests, on one time axis.

use std::collections::BTreeSet;

use super::escape;
use crate::history::{Call, Fault, Micros};

const LEFT: f64 = 84.0;
const WIDTH: f64 = 1020.0;
const FAULT_ROW: f64 = 17.0;
const NODE_ROW: f64 = 96.0;
/// Latency is drawn from 0.1 ms to 10 s.
const DECADES: f64 = 5.0;

pub fn draw(faults: &[Fault], calls: &[Call], healed: Micros) -> String {
    let last = calls.iter().map(|call| call.end).fold(healed.max(1), Micros::max);
    let x = |time: Micros| LEFT + WIDTH * time as f64 / last as f64;
    let (mut marks, mut top) = (Vec::new(), 18.0);

    for kind in faults.iter().map(|fault| &fault.kind).collect::<BTreeSet<_>>() {
        marks.push(format!("<text x=0 y={}>{kind}</text>", top + 11.0));
        for fault in faults.iter().filter(|fault| fault.kind == *kind) {
            let (left, detail) = (x(fault.start), escape(&fault.detail));
            let width = (x(fault.end) - left).max(3.0);
            marks.push(format!(
                "<rect class=fault x={left:.0} y={top} width={width:.0} height=14><title>{detail}</title></rect>"
            ));
            if width > 6.0 * detail.len() as f64 + 4.0 {
                marks.push(format!("<text class=detail x={:.0} y={}>{detail}</text>", left + 3.0, top + 11.0));
            }
        }
        top += FAULT_ROW;
    }

    for node in calls.iter().map(|call| call.node).collect::<BTreeSet<_>>() {
        top += 8.0;
        let y = |micros: Micros| top + NODE_ROW * (1.0 - ((micros as f64 / 100.0).log10() / DECADES).clamp(0.0, 1.0));
        marks.push(format!("<rect class=panel x={LEFT} y={top} width={WIDTH} height={NODE_ROW} />"));
        marks.push(format!("<text class=node x=0 y={}>n{node}</text>", top + NODE_ROW / 2.0));
        for (micros, label) in [(1_000, "1 ms"), (30_000, "30 ms"), (1_000_000, "1 s")] {
            let y = y(micros);
            marks.push(format!("<path class=grid d='M{LEFT} {y:.0}h{WIDTH}'/>"));
            marks.push(format!("<text text-anchor=end x={} y={:.0}>{label}</text>", LEFT - 4.0, y + 4.0));
        }
        for (class, succeeded) in [("answered", true), ("unanswered", false)] {
            let calls = calls.iter().filter(|call| call.node == node && call.succeeded() == succeeded);
            // One dot for each pixel bounds the size of the page.
            let dots: BTreeSet<_> = calls.map(|call| (x(call.start) as u32, y(call.end - call.start) as u32)).collect();
            let path: String = dots.iter().map(|(x, y)| format!("M{x} {y}h0")).collect();
            marks.push(format!("<path class={class} d='{path}'/>"));
        }
        top += NODE_ROW;
    }

    for second in (0..=last / 1_000_000).step_by(last as usize / 20_000_000 + 1) {
        marks.push(format!(
            "<text text-anchor=middle x={:.0} y={}>{second} s</text>",
            x(second * 1_000_000),
            top + 16.0
        ));
    }
    marks.push(format!(
        "<path class=healed d='M{0:.0} 14V{top}'/><text text-anchor=middle x={0:.0} y=10>healed</text>",
        x(healed)
    ));
    format!(
        "<svg role=img aria-label='Faults and latency over time' viewBox='0 0 {} {}'>{}</svg>\
         <p class=legend>Each dot is a request through that node, at the time it was sent: \
         <span class=answered>●</span> answered, <span class=unanswered>●</span> failed or of unknown outcome.</p>",
        LEFT + WIDTH + 20.0,
        top + 22.0,
        marks.concat()
    )
}
