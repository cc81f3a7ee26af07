"""Small tables under the `natural` analyzer."""


def natural_index(column="body", language=None):
    return {"name": column, "kind": "text", "column": column, "analyzer": "natural", **({"language": language} if language else {})}


def corpus(cluster, texts, language=None, **options):
    """Ids count from 1."""
    table = cluster.create({"id": "int64", "body": "string"}, indexes=[natural_index(language=language)], **options)
    table.upsert({"id": key, "body": text} for key, text in enumerate(texts, 1))
    return table


def assert_finds(table, expected, **options):
    """`expected` maps a query to the ids that it finds, in any order."""
    assert {query: sorted(table.ids(text={"query": query, **options})) for query in expected} == expected
