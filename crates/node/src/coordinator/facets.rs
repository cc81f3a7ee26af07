//! A query's facets: what each counts, over which rows, and how its counts are given.

use lockstep_filter::constant_as;
use lockstep_model::{
    ColumnType, Error, FacetCounts, FacetQuery, FeatureLevel, QueryRequest, RangeCount, Result, Value, limits, quoted,
};
use lockstep_shard::query::{Counts, Operand, Resolved, Scope};

use super::selection::Selection;

const DEFAULT_LIMIT: u64 = 10;

pub(super) struct FacetPlan {
    name: String,
    column: String,
    pub operand: Operand,
    /// `None` for the rows that the request selects.
    pub selection: Option<Selection>,
    limit: usize,
}

impl FacetPlan {
    /// No facet's filter reaches beyond `outer`.
    pub fn all(scope: &mut Scope<'_>, request: &QueryRequest, outer: Option<&Selection>) -> Result<Vec<Self>> {
        let facets = request.facets.iter().cloned().map(FacetQuery::from).chain(request.facet_queries.iter().cloned());
        let plans: Vec<Self> = facets.map(|facet| Self::new(scope, facet, outer)).collect::<Result<_>>()?;
        for (number, plan) in plans.iter().enumerate() {
            let differs = |other: &Self| (&other.operand, other.filter()) != (&plan.operand, plan.filter());
            if plans[..number].iter().any(|other| other.name == plan.name && differs(other)) {
                let cause = format!("two facets are called {}; give one another \"name\"", quoted(&plan.name));
                return Err(Error::invalid_argument(cause));
            }
        }
        Ok(plans)
    }

    fn new(scope: &mut Scope<'_>, facet: FacetQuery, outer: Option<&Selection>) -> Result<Self> {
        let FacetQuery { column, name, filter, bounds, limit } = facet;
        let Resolved { mut operand, ty, .. } = scope.operand(&column, &[])?.countable()?;
        if !bounds.is_empty() {
            scope.table.level.allow(FeatureLevel::SECOND, "a facet with bounds")?;
            let bounds = checked_bounds(&bounds, ty, limit)
                .map_err(|error| error.at(format_args!("bounds of {}", quoted(&column))))?;
            operand = Operand::Ranges { of: operand.into(), bounds };
        }
        let name = name.unwrap_or_else(|| column.clone());
        let filter = filter.map(|sql| scope.filter(&sql)).transpose().map_err(|error| error.at(quoted(&name)))?;
        let limit = limit.unwrap_or(DEFAULT_LIMIT);
        if limit > limits::RESULT_ROWS as u64 {
            return Err(Error::invalid_argument(format!("limit is {limit}, and the most is {}", limits::RESULT_ROWS)));
        }
        let selection = filter.map(|filter| Selection::of(scope, Some(filter)).within(outer));
        Ok(Self { name, column, operand, selection, limit: limit as usize })
    }

    /// The text of its own filter.
    pub fn filter(&self) -> Option<&str> {
        Some(&self.selection.as_ref()?.filter.as_ref()?.sql)
    }

    pub fn finish(&self, counts: &Counts) -> FacetCounts {
        let (name, column) = (self.name.clone(), self.column.clone());
        let Operand::Ranges { bounds, .. } = &self.operand else {
            return FacetCounts { name, column, counts: counts.most_frequent(self.limit), ranges: Vec::new() };
        };
        let range = |(number, from): (usize, &Value)| RangeCount {
            from: from.clone(),
            to: bounds.get(number + 1).cloned().unwrap_or(Value::Null),
            count: counts.of(&Value::Int(number as i64)),
        };
        FacetCounts { name, column, counts: Vec::new(), ranges: bounds.iter().enumerate().map(range).collect() }
    }
}

fn checked_bounds(bounds: &[Value], ty: ColumnType, limit: Option<u64>) -> Result<Vec<Value>> {
    let refuse = |cause: String| Err(Error::invalid_argument(cause));
    if bounds.len() > limits::FACET_BOUNDS {
        return refuse(format!("there are {}, and the most is {}", bounds.len(), limits::FACET_BOUNDS));
    }
    if limit.is_some() {
        return refuse("every range is given, so the facet takes no limit".into());
    }
    let (wanted, fits): (_, fn(&Value) -> bool) = match ty {
        ColumnType::Int64 | ColumnType::Float64 | ColumnType::Json => {
            ("numbers", |bound| matches!(bound, Value::Int(_) | Value::Float(_) | Value::BigInt(_)))
        }
        ColumnType::Timestamp => ("timestamps", |bound| matches!(bound, Value::Timestamp(_))),
        _ => return refuse(format!("it is {ty}, and only numbers and timestamps have ranges")),
    };
    let bounds: Vec<Value> = bounds.iter().map(|bound| constant_as(bound, ty)).collect::<Result<_>>()?;
    if let Some(misfit) = bounds.iter().find(|bound| !fits(bound)) {
        return refuse(format!("expected {wanted}, found {}", misfit.kind_name()));
    }
    match bounds.windows(2).position(|pair| pair[0] >= pair[1]) {
        Some(at) => refuse(format!("each must be above the one before, and number {} is not", at + 2)),
        None => Ok(bounds),
    }
}
