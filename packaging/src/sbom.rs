//! The bill of materials, in CycloneDX 1.5.

use anyhow::Result;
use host::Digest;
use serde_json::{Value, json};

use crate::{Release, VERSION, contents::Contents, dependencies::Crate};

pub fn build(release: &Release, contents: &Contents) -> Result<(String, Vec<u8>)> {
    let Contents { product, platform, dependencies, programs, .. } = contents;
    let name = format!("{}-{VERSION}-linux-{}", product.name, platform.architecture);
    let (mut components, mut graph) = (Vec::new(), Vec::new());
    for (id, it) in &dependencies.crates {
        components.push(component(id, it, programs.get(it.name.as_str()))?);
        graph.push(json!({"ref": id, "dependsOn": it.uses}));
    }
    let mut parts: Vec<_> = programs.keys().map(|program| format!("{program}@{VERSION}")).collect();
    for it in &dependencies.runtimes {
        let (id, licenses) = (format!("{}@{}", it.name, it.version), [json!({"expression": it.license})]);
        components.push(
            json!({"type": "library", "bom-ref": id, "name": it.name, "version": it.version, "licenses": licenses}),
        );
        parts.push(id);
    }
    graph.push(json!({"ref": name, "dependsOn": parts}));
    let subject = json!({"type": "application", "bom-ref": name, "name": product.name, "version": VERSION});
    let bill = json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {"timestamp": release.timestamp()?, "component": subject},
        "components": components,
        "dependencies": graph,
    });
    Ok((format!("{name}.cdx.json"), serde_json::to_vec_pretty(&bill)?))
}

fn component(id: &str, it: &Crate, program: Option<&Vec<u8>>) -> Result<Value> {
    let mut component = json!({
        "type": if program.is_some() { "application" } else { "library" },
        "bom-ref": id,
        "name": it.name,
        "version": it.version,
        "licenses": [{"expression": it.license()?}],
    });
    if it.source.is_some() {
        component["purl"] = format!("pkg:cargo/{}", id.replace('+', "%2B")).into();
    }
    if let Some(hash) = program.map(|bytes| Digest::of(bytes).to_string()).or(it.checksum.clone()) {
        component["hashes"] = json!([{"alg": "SHA-256", "content": hash}]);
    }
    Ok(component)
}
