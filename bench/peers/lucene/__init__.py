"""Lucene, from the jar and the JDK that come with conda-forge's OpenSearch."""

from pathlib import Path

from bench.peers import opensearch
from bench.shared.cache import conda_install


def name_and_command() -> tuple[str, list[str]]:
    """The command runs `Lucene.java`, with the vector API and the native calls that Lucene uses where it may."""
    prefix = conda_install("opensearch", opensearch.VERSION)
    [jar] = prefix.glob("libexec/opensearch/lib/lucene-core-*.jar")
    options = ["--add-modules=jdk.incubator.vector", "--enable-native-access=ALL-UNNAMED", "-Xms4g", "-Xmx4g", "-XX:+UseParallelGC"]
    command = [prefix / "lib/jvm/bin/java", *options, "--class-path", jar, Path(__file__).with_name("Lucene.java")]
    return f"Lucene {jar.stem.rpartition('-')[2]}", list(map(str, command))
