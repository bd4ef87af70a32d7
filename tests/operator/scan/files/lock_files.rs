//! Pinned crypto libraries.

use super::{assert_marked, text};

#[test]
fn only_releases_with_nothing_post_quantum_are_findings() {
    let cargo = "[[package]]\nname = \"ring\" => low ring 0.17.8\nversion = \"0.17.8\"
[[package]]\nname = \"ring\" => unknown ring 9.0.0\nversion = \"9.0.0\"
[[package]]\nname = \"string\"\nversion = \"0.1.0\"";
    let poetry =
        "[[package]]\nname = \"cryptography\" => low cryptography 47.0.0\nversion = \"47.0.0\"";
    let requirements = "Cryptography[ssh]==9.0 \\ => low Cryptography 9.0\n  --hash=sha256:00\ncryptography==48.0\n# cryptography==1.0\ncryptography>=3\ncryptography>=3,<42 => unknown cryptography\npycrypto => unknown pycrypto";
    let pipfile = "{\"default\": {\n\"cryptography\": { => low cryptography 42.0.5\n\"hashes\": [\"sha256:00\"],\n\"version\": \"==42.0.5\"}}}";
    let npm = "{\"packages\": {\n\"node_modules/a/node_modules/node-forge\": { => low node-forge 1.3.1\n\"version\": \"1.3.1\"}}}";
    let yarn = "node-forge@^1, node-forge@^1.2: => low node-forge 1.3.0\n  version \"1.3.0\"\n\n\"node-forge@npm:^0.10\": => low node-forge 0.10.0\n  version: 0.10.0";
    let pnpm = "packages:\n\n  node-forge@1.3.1: => low node-forge 1.3.1\n    resolution: {}\nsnapshots:\n  node-forge@1.3.1: {}";
    let go = "module a\ngo 1.23.4 => low go 1.23.4\nrequire (\n\tgolang.org/x/crypto v0.9.0 // indirect => low golang.org/x/crypto 0.9.0\n\tfilippo.io/age v1.3.0\n)\nexclude (\n\tgolang.org/x/crypto v0.1.0\n)\nreplace a\t=>\tgolang.org/x/crypto v0.2.0 => low golang.org/x/crypto 0.2.0";
    let gradle = "org.bouncycastle:bcprov-jdk18on:1.78.1=runtime => low org.bouncycastle:bcprov-jdk18on 1.78.1";
    let dependency = |version| {
        format!(
            "<dependency><artifactId>bcprov-jdk18on</artifactId> <groupId>org.bouncycastle</groupId><scope>test</scope><version>{version}</version></dependency>"
        )
    };
    let maven = format!(
        "<bc.version>1.77</bc.version>\n{} => low org.bouncycastle:bcprov-jdk18on 1.77\n<!-- {} -->\n{} => unknown org.bouncycastle:bcprov-jdk18on\n{}",
        dependency("${bc.version}"),
        dependency("1.60"),
        dependency("${elsewhere}"),
        dependency("1.79"),
    );
    let files = [
        ("Cargo.lock", cargo),
        ("poetry.lock", poetry),
        ("requirements-dev.txt", requirements),
        ("Pipfile.lock", pipfile),
        ("package-lock.json", npm),
        ("yarn.lock", yarn),
        ("pnpm-lock.yaml", pnpm),
        ("go.mod", go),
        ("new/go.mod", "go 1.24"),
        ("gradle.lockfile", gradle),
        ("pom.xml", &maven),
        ("conan.lock", "[\"openssl/3.2.1#c7b%17\"] => low openssl 3.2.1"),
    ];
    assert_marked(&files, "", |one| format!("{} {}", text(one, "risk"), text(one, "evidence")));
}
