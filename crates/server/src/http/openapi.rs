//! The OpenAPI 3.1 document, generated from the routes and the types of their bodies.

use std::sync::LazyLock;

use http::Method;
use lockstep_model::Code;
use lockstep_proto::json::{Empty, Failure};
use schemars::generate::SchemaSettings;
use schemars::{Schema, SchemaGenerator};
use serde_json::{Value, json};

use super::{JSON, ROUTES, Route, is_name, status};

pub fn document() -> &'static str {
    static DOCUMENT: LazyLock<String> = LazyLock::new(|| generate().to_string());
    &DOCUMENT
}

fn generate() -> Value {
    let settings = SchemaSettings::draft2020_12().with(|s| s.definitions_path = "/components/schemas".into());
    let mut generator = settings.into_generator();
    let mut paths = json!({});
    for route in ROUTES {
        paths[route.path][route.method.as_str().to_lowercase()] = describe(route, &mut generator);
    }
    let failure = json!({JSON: {"schema": generator.subschema_for::<Failure>()}});
    let mut responses = json!({});
    for code in Code::ALL {
        responses[code.name()] = json!({"description": format!("Failed as `{}`.", code.name()), "content": failure});
    }
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Lockstep",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Every node accepts every request. Wherever a table is named, an alias may stand for it.",
            "license": {"name": env!("CARGO_PKG_LICENSE"), "identifier": env!("CARGO_PKG_LICENSE")},
        },
        // A token is needed only by a node that has a token file.
        "security": [{}, {"token": []}],
        "paths": paths,
        "components": {
            "schemas": generator.take_definitions(true),
            "responses": responses,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    })
}

fn describe(route: &Route, generator: &mut SchemaGenerator) -> Value {
    let mut responses =
        json!({"200": {"description": "Done.", "content": {JSON: {"schema": (route.reply)(generator)}}}});
    for &code in Code::ALL {
        responses[status(code).as_str()] = json!({"$ref": format!("#/components/responses/{}", code.name())});
    }
    let request = (route.request)(generator);
    let fields = definition(&request, generator).map(|definition| &definition["properties"]);
    let in_query = |&name: &&str| {
        let mut schema = fields.map(|fields| fields[name].clone()).unwrap_or_default();
        // JSON would also take null.
        schema["type"] = "integer".into();
        json!({"name": name, "in": "query", "schema": schema})
    };
    let in_path = route.path.split('/').filter(|segment| is_name(segment)).map(parameter);
    let parameters: Vec<_> = in_path.chain(route.query.iter().map(in_query)).collect();
    let mut operation = json!({
        "operationId": route.id,
        "summary": route.summary.trim(),
        "parameters": parameters,
        "responses": responses,
    });
    if let Some(role) = route.operation.role {
        operation["description"] = format!("Needs the `{}` role.", role.name()).into();
    }
    if request != generator.subschema_for::<Empty>() && route.method != Method::GET {
        // No body stands for `{}`, which is enough unless a field is required.
        let required = definition(&request, generator).is_some_and(|definition| definition.get("required").is_some());
        operation["requestBody"] = json!({"required": required, "content": {JSON: {"schema": request}}});
    }
    operation
}

fn definition<'a>(reference: &Schema, generator: &'a SchemaGenerator) -> Option<&'a Value> {
    generator.definitions().get(reference.get("$ref")?.as_str()?.rsplit('/').next()?)
}

fn parameter(segment: &str) -> Value {
    let name = segment.trim_matches(['{', '}']);
    let schema = match name {
        "column" | "backup" => json!({"type": "string", "minLength": 1}),
        _ => json!({"type": "string", "pattern": "^[A-Za-z0-9_-]{1,128}$"}),
    };
    json!({"name": name, "in": "path", "required": true, "schema": schema})
}
