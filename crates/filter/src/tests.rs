//! The language by example, its limits, and each fast path against row-at-a-time evaluation.

use arrow_array::ArrayRef;
use lockstep_model::{
    Code, ColumnSpec, ColumnType, FeatureLevel, Key, Params, RowMask, Table, TableId, TableSpec, Value, timestamp,
};
use rand::prelude::*;

use crate::json::{self, Integers};
use crate::{Cells, Condition, Expression, Filter, NOW, Rank, Ranks, Scalar, Test, Zone};

const COLUMNS: [(&str, ColumnType); 10] = [
    ("id", ColumnType::Int64),
    ("user", ColumnType::String),
    ("n", ColumnType::Int64),
    ("x", ColumnType::Float64),
    ("s", ColumnType::String),
    ("ok", ColumnType::Bool),
    ("made at", ColumnType::Timestamp),
    ("raw", ColumnType::Binary),
    ("tags", ColumnType::StringList),
    ("meta", ColumnType::Json),
];

/// A value for each of `COLUMNS`.
type Row = [Value; COLUMNS.len()];

fn newest(spec: &TableSpec) -> Table {
    let mut table = Table::create(TableId(1), "t", spec, 1).unwrap();
    table.level = FeatureLevel::NEWEST;
    table
}

fn table() -> Table {
    let spec = TableSpec {
        columns: COLUMNS.map(|(name, ty)| ColumnSpec { name: name.into(), ty }).into(),
        key: vec!["id".into(), "user".into()],
        shards: Some(64),
        ..TableSpec::default()
    };
    newest(&spec)
}

fn compile(sql: &str) -> lockstep_model::Result<Filter> {
    Filter::compile(&table(), sql, &params())
}

fn params() -> Params {
    Params::from([
        (NOW.into(), Value::Timestamp(timestamp::parse("2024-06-07T12:00:00Z").unwrap())),
        ("quote".into(), "x' OR 'a' = 'a".into()),
        ("ids".into(), vec![1.into(), 7.0.into()].into()),
        ("words".into(), vec!["b".into(), "z".into()].into()),
        ("none".into(), Vec::new().into()),
        ("when".into(), "2024-05-31T14:00:00+02:00".into()),
    ])
}

fn slot(id: lockstep_model::ColumnId) -> usize {
    static TABLE: std::sync::LazyLock<Table> = std::sync::LazyLock::new(table);
    TABLE.columns.iter().position(|column| column.id == id).unwrap()
}

/// Sliced, so that their bitmaps do not start at a word.
fn arrays(columns: &[lockstep_model::Column], rows: &[Row]) -> Vec<ArrayRef> {
    let array = |column: &lockstep_model::Column| {
        let cells = [Value::Null].into_iter().chain(rows.iter().map(|row| row[slot(column.id)].clone()));
        Value::to_array(column.ty, &cells.collect::<Vec<_>>()).unwrap().slice(1, rows.len())
    };
    columns.iter().map(array).collect()
}

fn example() -> Row {
    let meta = r#"{"i": 9007199254740993, "f": 1.0, "s": "É", "b": true, "z": null, "a": [1, "x"], "o": {"k y": 2},
        "big": 9223372036854775809, "bigs": [-9223372036854775809], "at": "2024-02-29 08:00",
        "items": [{"name": "mug", "sizes": [1, 2]}, {"name": null}, {"name": "pot", "sizes": [3]}]}"#;
    [
        7.into(),
        "Zoë\n100%".into(),
        Value::Null,
        (-0.0).into(),
        "ab".into(),
        true.into(),
        Value::Timestamp(timestamp::parse("2024-05-31T12:00:00Z").unwrap()),
        Value::Binary(vec![0, 255]),
        vec!["a".into(), "b".into()].into(),
        Value::Json(meta.into()),
    ]
}

/// What `sql` is for the example row: true, false or unknown.
fn truth(sql: &str) -> Option<bool> {
    truth_in(&table(), sql)
}

fn truth_in(table: &Table, sql: &str) -> Option<bool> {
    let row = example();
    let passes = |sql: &str| {
        let filter = Filter::compile(table, sql, &params()).unwrap_or_else(|error| panic!("{sql}: {error}"));
        filter.select(&arrays(filter.columns(), std::slice::from_ref(&row)), RowMask::all(1)).any()
    };
    passes(sql).then_some(true).or_else(|| passes(&format!("NOT ({sql})")).then_some(false))
}

#[test]
fn the_language_by_example() {
    let true_ = r#"
        id = 7.0 ; id<>-7 ; id<=7 ; 6.5<id ; 1 + 2 * 3 = id ; -id / 2 = -3 ; -id % 2 = -1 ; id / 2.0 = 3.5 ; id%2=1
        -9223372036854775808 % -1 = 0 ; id < 9223372036854775808 ; x = 0 ; x IN (0.0) ; n IS NULL ; n > 1 OR ok
        ok ; ok IS TRUE ; (n > 1) IS NOT FALSE ; (id > 1) = ok ; id BETWEEN 7 AND 8 AND ok ; id in $ids ; id IN ($ids, 3)
        id IN (n, id) ; n NOT IN $none ; s IN ('ab', NULL) ; user LIKE 'Zo__100\%' ; user LIKE '%!%' ESCAPE '!' ; s LIKE s
        length(user) = 8 ; LOWER(meta.s) = 'é' ; length(tags) = 2 ; "made at" = $when ; "made at" > '2024-05-31'
        raw = 'AP8=' ; raw = x'00ff' ; array_contains(tags, 'a') ; array_has_any(tags, $words) ; array_contains(meta.a, 1.0)
        array_has_any(tags, ARRAY['a']) ; meta.i > 9007199254740992.0 ; meta.f = 1 ; meta.b ; meta.z IS NULL
        meta.missing.too IS NULL ; meta.o."k y" * 2 = 4 ; meta.a IS NOT NULL ; meta.f IN (1, 'a') ; ok /* a comment */"#;
    let false_ = r#"
        s = $quote ; n > 1 AND NOT ok ; s LIKE 'A%' ; s LIKE 'a' ; id NOT BETWEEN 7 AND 7 ; id BETWEEN n AND 3 ; n IN ()
        array_has_any(tags, $none) ; array_contains(tags, s) ; meta.i = 9007199254740992 ; meta.f IN (2, 3) ; FALSE"#;
    let unknown = r#"
        NULL ; n = n ; id = NULL ; id NOT IN (1, NULL) ; n > 1 AND ok ; id / 0 = 1 ; id % 0 = 1 ; 1 / x = 1 ; 1e308 * id > 0
        9223372036854775807 + id > 0 ; meta.f = '1' ; meta.s > 1 ; meta.a = meta.a ; meta.f IN (2, 'a') ; meta.f LIKE '%'
        meta.s + 1 = 1 ; meta.f ; array_contains(tags, NULL) ; array_contains(meta.s, 'É') ; length(meta.f) = 1"#;
    for (cases, expected) in [(true_, Some(true)), (false_, Some(false)), (unknown, None)] {
        for sql in cases.trim().split([';', '\n']) {
            assert_eq!(truth(sql), expected, "{sql}");
            assert_eq!(truth_in(&first_level(), sql), expected, "{sql}");
        }
    }
}

fn first_level() -> Table {
    let mut table = table();
    table.level = FeatureLevel::FIRST;
    table
}

#[test]
fn everyday_sql_by_example_and_none_of_it_at_the_first_level() {
    let true_ = r#"
        user ILIKE 'ZOË_1%' ; 'ΟΔΟΣ' ILIKE 'οδος' ; 'İ' ILIKE '_' ; s NOT ILIKE user ; upper('straße') = 'STRASSE'
        s || id || '-' || ok || x = 'ab7-true0.0' ; trim('  a ') = 'a' ; ltrim('xyaxy', 'yx') = 'axy' ; rtrim(' a ') = ' a'
        substr(user, 3, 1) = 'ë' ; substr(s, 0, 2) = 'a' ; substr(s, -5, 2) = '' ; substr(s, 2) = 'b' ; starts_with(s, '')
        starts_with(user, 'Zo') ; NOT starts_with(s, '%') ; ends_with(user, '%') ; starts_with(s, s) ; abs(-id) = 7
        round(2.5) = 3 ; round(-2.5) = -3 ; round(1.2345, 2) = 1.23 ; round(-150, -2) = -200 ; round(id, -99) = 0
        round(1e300, 99) = 1e300 ; floor(-0.5) = -1 ; ceil(meta.f + 0.1) = 2 ; least(id, n, 9) = 7 ; greatest(s, 'b') = 'b'
        ln(exp(1)) = 1 ; sqrt(id * id) = id ; power(2, id) = 128 ; log10(1000) = 3 ; coalesce(n, meta.z, id) = 7
        nullif(id, 7) IS NULL ; nullif(id, n) = 7 ; n IS DISTINCT FROM 5 ; n IS NOT DISTINCT FROM NULL ; meta.f IS DISTINCT FROM '1'
        CASE WHEN n > 0 THEN 1 WHEN ok THEN 2 END = 2 ; CASE s WHEN 'a' THEN 1 ELSE 0.5 END = 0.5 ; CASE n WHEN NULL THEN 1 END IS NULL
        CAST(id AS DOUBLE PRECISION) / 2 = 3.5 ; CAST(2.5 AS INT) = 2 ; CAST(' 12 ' AS BIGINT) = 12 ; id::text = '7' ; -1::bool
        CAST(meta.o AS TEXT) = '{"k y": 2}' ; CAST(meta.at AS DATE) = DATE '2024-02-29' ; CAST(meta.big AS TEXT) LIKE '%809'
        (id, s) IN ((1, 'a'), (7, 'ab')) ; (id, n) NOT IN ((8, 1)) ; array_has_all(tags, ['b', 'a']) ; array_has_all(tags, $none)
        meta.a[1] = 'x' ; meta.a[2] IS NULL ; meta.items[2].sizes[0] = 3 ; tags[0] = 'a' ; array_length(meta.items) = 3
        array_contains(meta.items[*].name, 'pot') ; length(meta.items[*].name) = 2 ; meta.o[*] IS NULL
        array_has_all(meta.items[*].sizes[*], [3, 1.0]) ; "made at" = '2024-05-31 12:00' ; "made at" = '2024-05-31 14:00:00+02'
        "made at" = now() - interval '1 week' ; now() - "made at" > interval '167.5 hours' ; "made at" = TIMESTAMP $when
        "made at" + interval '1 month' = '2024-06-30T12:00:00Z' ; "made at" - interval '1 day' * id < DATE '2024-05-25'
        extract(epoch FROM now() - "made at") = 604800 ; extract(dow FROM "made at") = 5 ; extract(doy FROM meta.at) = 60
        date_trunc('week', "made at") = '2024-05-27' ; date_trunc('quarter', now()) = '2024-04-01'
        extract(hour FROM TIMESTAMP '1969-12-31 23:59:59') = 23 ; extract(week FROM DATE '2021-01-01') = 53
        round(geo_distance(0, 0, 0, 180)) = 20015114 ; round(geo_distance(0, 179.5, 0, -179.5)) = 111195"#;
    let unknown = r#"
        s || n = 'ab' ; ln(x) < 0 ; sqrt(-id) > 0 ; exp(1000 * id) > 0 ; abs(-9223372036854775808) > 0 ; substr(s, 1, -1) = ''
        CAST(s AS INT) = 0 ; CAST(meta.big AS INT) > 0 ; least(meta.s, 1) = 1 ; (id, n) IN ((7, 1)) ; geo_distance(91, 0, id, 0) > 0
        "made at" + interval '9000 years' > now() ; array_has_all(meta.s, ['É']) ; upper(meta.f) = '1'"#;
    for (cases, expected) in [(true_, Some(true)), (unknown, None)] {
        for sql in cases.trim().split([';', '\n']) {
            assert_eq!(truth(sql), expected, "{sql}");
            let refusal = Filter::compile(&first_level(), sql, &params()).expect_err(sql);
            assert!(refusal.message.contains("needs feature level 2"), "{sql}: {refusal}");
        }
    }
}

#[test]
fn large_integers_in_json_are_exact_and_at_the_first_level_are_rounded() {
    for (sql, exact, rounded) in [
        ("meta.big = 9223372036854775809", true, true),
        ("meta.big = 9223372036854775810", false, true),
        ("meta.big IN (1, 9223372036854775808.0)", false, true),
        ("meta.big > 9223372036854775808", true, false),
        ("array_contains(meta.bigs, -9223372036854775808)", false, true),
        ("x + 1e23 = 100000000000000000000000", true, true),
    ] {
        assert_eq!([truth(sql), truth_in(&first_level(), sql)], [Some(exact), Some(rounded)], "{sql}");
    }
}

#[test]
fn columns_named_as_keywords_keep_their_meaning() {
    let names = ["case", "date", "interval", "cast", "end", "when", "ilike", "extract", "now"];
    let columns = names.map(|name| ColumnSpec { name: name.into(), ty: ColumnType::Int64 }).into();
    let spec = TableSpec { columns, key: vec!["case".into()], ..TableSpec::default() };
    let table = newest(&spec);
    for name in names {
        let sql = "@ -1 < @ AND @ NOT IN (@ + 1) AND @ IS NOT NULL AND @ BETWEEN @ AND @ OR 1 = @".replace('@', name);
        let filter = Filter::compile(&table, &sql, &Params::new()).unwrap();
        assert!(matches!(filter.columns(), [only] if only.name == name), "{sql}");
    }
}

#[test]
fn an_expression_gives_values_of_the_type_that_it_states() {
    let ranks = Ranks::NONE.with(Rank::Score, Some(0.5));
    for (sql, ty, expected) in [
        ("_score * id", ColumnType::Float64, "Float(3.5)"),
        ("id / 2", ColumnType::Int64, "Int(3)"),
        ("coalesce(id, x)", ColumnType::Float64, "Float(7.0)"),
        ("CASE WHEN ok THEN meta.i + 1 ELSE 0.5 END", ColumnType::Float64, "Float(9007199254740994.0)"),
        ("abs(meta.i)", ColumnType::Json, "Int(9007199254740993)"),
        ("coalesce(meta.z, 'none')", ColumnType::Json, "String(\"none\")"),
        ("(meta.items[*].sizes[0])", ColumnType::Json, "List([Int(1), Int(3)])"),
        ("greatest('2030-01-01', now()) > now()", ColumnType::Bool, "Bool(true)"),
    ] {
        let expression = Expression::compile(&table(), sql, &params(), &[Rank::Score]).unwrap();
        let arrays = arrays(expression.columns(), &[example()]);
        let cells = arrays.iter().zip(expression.columns());
        let cells: Vec<_> = cells.map(|(array, column)| Cells::new(array, column.ty, Integers::Exact)).collect();
        let value = format!("{:?}", expression.evaluate(&cells, 0, &ranks).into_value());
        assert_eq!((expression.ty(), value.as_str()), (ty, expected), "{sql}");
    }
    for (sql, cause) in
        [("1 + _distance", "position 5: there is no _distance here"), ("now() - now()", "use extract(epoch")]
    {
        assert!(Expression::compile(&table(), sql, &params(), &[]).unwrap_err().message.contains(cause), "{sql}");
    }
}

#[test]
fn a_concatenation_cannot_outgrow_a_row() {
    let row =
        |bytes| std::array::from_fn(|slot| if slot == 4 { "x".repeat(bytes).into() } else { example()[slot].clone() });
    let filter = compile(&format!("{} IS NULL", ["s"; 1000].join(" || "))).unwrap();
    let selected = filter.select(&arrays(filter.columns(), &[row(1 << 10), row(1 << 20)]), RowMask::all(2));
    assert_eq!(Vec::from_iter(selected.rows()), [1]);
}

#[test]
fn an_error_names_the_position_and_the_cause() {
    for (sql, message) in [
        ("", "position 1: expected a column or a value, found the end"),
        ("ok AND tgas IS NULL", r#"position 8: unknown column "tgas"; did you mean "tags"?"#),
        ("ok AND\n  n = 'a'", "line 2, position 7: cannot compare a number with a string"),
        ("(n = 1", r#"position 7: expected ")", found the end"#),
        ("n = 1; DROP TABLE t", r#"position 6: expected an operator or the end, found ";""#),
        ("s = 'a", "position 5: Unterminated string literal"),
        ("n + 1", "position 1: expected a condition, found a number"),
        ("s + 1 = 2", "position 1: expected a number, found a string"),
        ("lowr(s) = 'a'", r#"position 1: unknown function "lowr"; did you mean "lower"?"#),
        ("id IN $idz", r#"position 7: parameter "idz" is not in "params"; did you mean "ids"?"#),
        ("id = $ids", "position 6: a list can only follow IN, or be given to array_has_any"),
        ("id IN $words", "position 7: cannot compare a number with a string"),
        ("tags = 'a'", "position 8: cannot compare a list with a string; use array_contains or array_has_any"),
        ("s.a = 1", r#"position 1: a path needs a json column, and "s" is string"#),
        ("ifnull(n, 0) = 1", r#"position 1: unknown function "ifnull"; use coalesce(a, b)"#),
        ("nullif(n) = 1", "position 1: nullif is written as in nullif(a, b)"),
        ("round() = 1", "position 1: round takes one or two arguments"),
        ("coalesce(n, s) = 1", "position 13: expected a number here too, found a string; use CAST"),
        ("CASE WHEN ok THEN ok", "position 21: expected END, found the end"),
        ("(id, s) IN ((1, s))", "position 13: expected 2 constants in parentheses"),
        ("meta.a[*] = 1", "position 13: cannot compare a list with a number; use array_contains or array_has_any"),
        ("meta.a[-1] = 1", r#"position 8: expected a position from 0, or *, found "-""#),
        (
            "meta->'a' = 1",
            r#"position 5: expected an operator or the end, found "->"; write a JSON path as meta.a[0].b"#,
        ),
        (
            "now() > DATE '2024-02-30'",
            "position 14: this constant is not a valid date, such as '2024-05-31' or '2024-05-31 12:00:00'",
        ),
        (
            "now() - 7 > now()",
            "position 9: cannot calculate this with a timestamp and a number; write as in made - interval '1 day' * 7",
        ),
        ("x < 1e999", r#"position 5: "1e999" is not a finite number"#),
        (r"s LIKE 'a\'", "position 8: the pattern ends in its escape character"),
        (r#""made at" > 'May'"#, r#"position 13: "May" is not an RFC 3339 timestamp such as 2024-05-31T12:00:00Z"#),
    ] {
        let error = compile(sql).unwrap_err();
        assert_eq!((error.code, error.message), (Code::InvalidArgument, format!("filter, {message}")));
    }
}

#[test]
fn another_dialect_is_refused_with_the_nearest_form() {
    for (sql, advice) in [
        ("now() > now() - interval '1' day", "interval '7 days'"),
        ("now() > now() - interval 7 day", "interval '7 days'"),
        ("current_date > now()", "now()"),
        ("'a' = ANY(tags)", "array_contains"),
        ("'a' IN tags", "array_contains"),
        ("mod(n, 2) = 0", "a % b"),
        ("substring(s from 2 for 3) = 'a'", "substr(s, 2, 3)"),
        ("trim(both ' ' from s) = 'a'", "ltrim"),
        ("CAST(s AS varchar(10)) = 'a'", "no size"),
        ("now() > TIMESTAMP WITH TIME ZONE '2024-01-01'", "UTC"),
        ("(id, s) = (1, 'a')", "IN ((1, 2))"),
    ] {
        let message = compile(sql).unwrap_err().message;
        assert!(message.contains(advice), "{sql}: {message}");
    }
}

#[test]
fn long_and_deep_filters_fit_a_small_stack() {
    let nest = |open: &str, inner: &str, close: &str, levels| open.repeat(levels) + inner + &close.repeat(levels);
    let check = move || {
        let flat: Vec<String> = (0..20_000).map(|id| format!("id = {id}")).collect();
        assert_eq!(truth(&flat.join(" OR ")), Some(true));
        assert_eq!(truth(&("id > 1 AND ".repeat(20_000) + "ok")), Some(true));
        assert_eq!(truth(&format!("id{} = 7", " + 1 - 1".repeat(20_000))), Some(true));
        // Each of these would double the work at each level if an operand were copied or evaluated twice.
        for close in [") BETWEEN ok AND ok", ") IN (ok, ok) IS TRUE", ") = true AND ok OR n > 1"] {
            assert_eq!(truth(&nest("(", "ok", close, 64)), Some(true), "{close}");
        }
        assert_eq!(truth(&nest("NOT (", "ok", ")", 64)), Some(true));
        assert_eq!(truth(&(nest("0 + 1 * -(", "id", ")", 64) + " = 7")), Some(true));
        assert_eq!(truth(&(nest("lower(", "s", ")", 64) + " = s")), Some(true));
        assert_eq!(truth(&nest("CASE WHEN ok THEN ", "ok", " END", 64)), Some(true));
        assert_eq!(truth(&(nest("coalesce('' || ", "s", "::text)", 64) + " = s")), Some(true));
        assert_eq!(truth(&format!("now(){} > '2024-06-07'", " + interval '1 day'".repeat(20_000))), Some(true));
        for (open, close) in [
            ("(", ")"),
            ("CASE WHEN ", ""),
            ("cast(", " AS bool)"),
            ("NOT ", ""),
            ("- ", ""),
            ("lower(", ")"),
            ("[", "]"),
            ("id IN (", ")"),
        ] {
            for levels in [65, 50_000] {
                let error = compile(&nest(open, "ok", close, levels)).unwrap_err();
                assert!(error.message.ends_with("nested more than 64 levels deep"), "{open}: {error}");
            }
        }
    };
    std::thread::Builder::new().stack_size(2 << 20).spawn(check).unwrap().join().unwrap();
}

#[test]
fn a_filter_is_limited_in_bytes_with_its_parameters_filled_in() {
    assert_eq!(compile(&("ok OR ".repeat(200_000) + "ok")).unwrap_err().code, Code::TooLarge);
    let params = Params::from([("big".into(), "x".repeat(1 << 20).into())]);
    let repeated = "s = $big OR ".repeat(10_000) + "ok";
    assert_eq!(Filter::compile(&table(), &repeated, &params).unwrap_err().code, Code::TooLarge);
}

#[test]
fn a_filter_that_fixes_the_key_names_its_shards() {
    let table = table();
    let shards = |sql| compile(sql).unwrap().shards(&table);
    let home = |id: i64, user: &str| table.shard_of(&Key::of_values(&[id.into(), user.into()]).unwrap().0);
    for sql in
        ["id = 7.0 AND user = 'a' AND n > 1", "NOT (3 + 4 != id OR user <> 'a')", "id IN (7, 7.5) AND 'a' = user"]
    {
        assert_eq!(shards(sql), Some(vec![home(7, "a")]), "{sql}");
    }
    let mut pairs = vec![home(1, "a"), home(2, "b")];
    pairs.sort();
    assert_eq!(shards("ok AND (id = 1 AND user = 'a' OR id = 2 AND user = 'b')"), Some(pairs));
    assert_eq!(shards("id = NULL").map(|shards| shards.len()), Some(1));
    for sql in ["id = 7", "id = 7 AND user = 'a' OR n = 1", "NOT (id = 7 AND user = 'a')", "id > 7 AND user = 'a'"] {
        assert_eq!(shards(sql), None, "{sql}");
    }
}

fn pick<T: Clone>(rng: &mut StdRng, from: &[T]) -> T {
    from.choose(rng).unwrap().clone()
}

fn random_row(rng: &mut StdRng) -> Row {
    let word = |rng: &mut StdRng| Value::from(pick(rng, &["", "a", "ab", "Ab", "b", "é"]));
    let inner = pick(
        rng,
        &["1", "1.0", "2.5", "-1", "\"a\"", "\"ab\"", "true", "null", "[1,\"a\"]", "{}", "9223372036854775809"],
    );
    let mut row = [
        rng.random_range(0..4_i64).into(),
        word(rng),
        pick(rng, &[i64::MIN, -1, 0, 1, 2, (1 << 53) + 1, i64::MAX]).into(),
        pick(rng, &[-0.0, 1.0, 2.5, 2_f64.powi(53), 1e308]).into(),
        word(rng),
        rng.random::<bool>().into(),
        Value::Timestamp(rng.random_range(-1..2)),
        Value::Null,
        (0..rng.random_range(0..3)).map(|_| word(rng)).collect::<Vec<_>>().into(),
        Value::Json(format!("{{\"{}\": {inner}}}", pick(rng, &["p", "p", "q"]))),
    ];
    row[2..].iter_mut().filter(|_| rng.random_bool(0.2)).for_each(|cell| *cell = Value::Null);
    row
}

fn random_filter(rng: &mut StdRng, depth: u32) -> String {
    if depth > 0 && rng.random_bool(0.75) {
        let shape = pick(
            rng,
            &["(A AND B)", "(A AND B)", "(A OR B)", "(A OR B)", "NOT (A)", "((A) IS NOT FALSE)", "((A) = (B))"],
        );
        let (before, after) = shape.split_once('A').unwrap();
        let after = after.replace('B', &random_filter(rng, depth - 1));
        return format!("{before}{}{after}", random_filter(rng, depth - 1));
    }
    let leaves = "id = #;user = @;(id = # AND user = @);(id IN (#, #) AND user = @);id IN (#, #);? ~ #;? ~ #;# ~ ?;? ~ ?;? ^ # ~ #;? ^ ? ^ # ~ ?;? IS NULL;ok;\
        ? BETWEEN # AND #;? NOT IN (#, #);? IN (#, ?);s ~ @;meta.p ~ @;meta.p IN (#, @);meta.p;s LIKE 'a%';meta.p LIKE 'a_';\
        s LIKE '%';s LIKE user;lower(s) = @;array_contains(tags, @);array_has_any(tags, [@, @]);array_contains(meta.p, #);\
        (id, user) IN ((#, @), (#, @));(?, s) NOT IN ((#, @));(meta.p, ?) IN ((#, #), (@, #));array_has_all(tags, [@, @]);\
        starts_with(s, @);starts_with(meta.p, @);coalesce(meta.p, @) ^ ? ~ #;abs(?) ^ ? ~ #;meta.p[0] ~ ?;meta.p ~ 9223372036854775809;\
        \"made at\" + interval '1 microsecond' * n ~ '1970-01-01';\"made at\" ~ now() - interval '1 day' * 19881 - interval '12 hours';\
        array_contains(meta.p[*], #);array_has_all(meta.p[*], [#, #]);meta.p[1] ~ @;meta.p[1] IS NULL;meta.p[*] IS NULL;\
        tags IS NULL;\"made at\" ~ '1970-01-01'";
    let leaf = pick(rng, &leaves.split(';').collect::<Vec<_>>());
    let fill = |next| match next {
        '#' => pick(rng, &["0", "1", "1", "2", "-1", "1.0", "2.5", "9007199254740993", "NULL"]).into(),
        '@' => pick(rng, &["'a'", "'a'", "'ab'", "''", "'é'", "NULL"]).into(),
        '?' => pick(rng, &["id", "n", "x", "meta.p"]).into(),
        '~' => pick(rng, &["=", "!=", "<", "<=", ">", ">="]).into(),
        '^' => pick(rng, &["+", "-", "*", "/", "%"]).into(),
        other => String::from(other),
    };
    leaf.chars().map(fill).collect()
}

/// What a condition means for one row.
fn holds(condition: &Condition, row: &Row, unknown: bool) -> bool {
    let (target, test) = match condition {
        Condition::Unknown => return unknown,
        Condition::All(parts) => return parts.iter().all(|part| holds(part, row, unknown)),
        Condition::Any(parts) => return parts.iter().any(|part| holds(part, row, unknown)),
        Condition::Test(target, test) => (target, test),
    };
    let value = match &row[slot(target.column)] {
        Value::Json(document) => match json::extract(document, &target.path, Integers::Exact).descend(&target.steps) {
            found @ Scalar::Found(..) => {
                Value::List(found.elements().unwrap().into_iter().map(Scalar::into_value).collect())
            }
            value => value.into_value(),
        },
        value => value.clone(),
    };
    match (test, &value) {
        (Test::Null, _) => value.is_null(),
        (Test::NotNull, _) => !value.is_null(),
        (Test::OneOf(values), Value::List(elements)) => elements.iter().any(|element| values.contains(element)),
        (Test::OneOf(values), _) => values.contains(&value),
        (Test::Range(low, high), _) => {
            use std::ops::{Bound, RangeBounds};
            let same_kind = |bound: &Bound<Value>| match bound {
                Bound::Unbounded => true,
                Bound::Included(limit) | Bound::Excluded(limit) => {
                    Scalar::from(limit).compare(&(&value).into()).is_some()
                }
            };
            same_kind(low) && same_kind(high) && (low.as_ref(), high.as_ref()).contains(&value)
        }
    }
}

fn zone(rows: &[Row], slot: usize) -> Option<Zone<'_>> {
    let cells = || rows.iter().map(|row| &row[slot]);
    let values = || {
        cells().flat_map(|cell| match cell {
            Value::Null => &[],
            Value::List(elements) => &elements[..],
            _ => std::slice::from_ref(cell),
        })
    };
    (COLUMNS[slot].1 != ColumnType::Json).then(|| Zone {
        has_nulls: cells().any(Value::is_null),
        has_values: !cells().all(Value::is_null),
        min: values().min(),
        max: values().max(),
    })
}

#[test]
fn columns_conditions_zones_and_shards_agree_with_each_row() {
    let (table, mut pruned_blocks, mut pruned_shards) = (table(), 0, 0);
    for seed in 0..2500 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let sql = random_filter(rng, 3);
        let filter = compile(&sql).unwrap_or_else(|error| panic!("{sql}: {error}"));
        let rows: Vec<Row> = (0..rng.random_range(1..100)).map(|_| random_row(rng)).collect();
        let arrays = arrays(filter.columns(), &rows);
        let passes: Vec<bool> = (0..rows.len()).map(|row| filter.matches(&arrays, row)).collect();

        let density = pick(rng, &[0.1, 0.9, 1.0]);
        let offered = RowMask::from_rows(rows.len(), (0..rows.len() as u32).filter(|_| rng.random_bool(density)));
        let obvious = RowMask::from_rows(rows.len(), offered.rows().filter(|&row| passes[row as usize]));
        assert_eq!(filter.select(&arrays, offered), obvious, "seed {seed}: {sql}");

        let shards = filter.shards(&table);
        pruned_shards += usize::from(shards.is_some());
        for (row, &passes) in rows.iter().zip(&passes) {
            let implied = holds(filter.condition(), row, passes);
            assert_eq!(implied, passes, "seed {seed}: {sql} on {row:?}");
            let home = table.shard_of(&Key::of_values(&row[..2]).unwrap().0);
            assert!(!passes || shards.as_ref().is_none_or(|shards| shards.contains(&home)), "seed {seed}: {sql}");
        }
        for (block, passes) in rows.chunks(2).zip(passes.chunks(2)) {
            let may_hold = filter.condition().may_hold(&|column| zone(block, slot(column)));
            assert!(may_hold || !passes.contains(&true), "seed {seed}: {sql} on {block:?}");
            pruned_blocks += usize::from(!may_hold);
        }
    }
    assert!(pruned_blocks > 5000 && pruned_shards > 100, "{pruned_blocks} {pruned_shards}");
}

#[test]
fn any_sequence_of_tokens_compiles_or_is_refused_with_a_position() {
    let tokens = "( ) [ ] , . ' \" $ $ids $$ id s meta tags ok 1 1e .5 - * = < NOT AND IN IS NULL LIKE BETWEEN x' é \\ /* lower \0 CASE WHEN THEN END :: || cast( AS int interval '1' extract( FROM round(";
    let (tokens, rng): (Vec<&str>, _) = (tokens.split(' ').collect(), &mut StdRng::seed_from_u64(1));
    for _ in 0..10_000 {
        let sql = (0..rng.random_range(1..8))
            .map(|_| pick(rng, &tokens).to_owned() + pick(rng, &[" ", " ", ""]))
            .collect::<String>();
        assert!(compile(&sql).err().is_none_or(|error| error.message.starts_with("filter, position ")), "{sql}");
    }
}
