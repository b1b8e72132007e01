//! The part of resolving that needs nothing but the document.

use std::sync::Arc;

use anyhow::{Context, Result};
use host::{Digest, NodePath, layout};

use super::{Request, Resolved};
use crate::{
    apply::{
        desired::{Desired, FileSpec, ImageFile, Origin, UnitSpec},
        in_place::{KUBELET_CONFIG, KubeletSettings},
        static_pods,
    },
    containerd,
    osc::{Content, File, Unit},
};

const UNIT_MODE: u32 = 0o600;
const HOSTS_TOML_MODE: u32 = 0o644;

impl Resolved {
    /// Later kinds win a path, in the order in which the Go agent writes them: files, registries, units.
    pub(in crate::apply) fn from_document(request: &Request, known: &Desired) -> Result<Self> {
        let osc = &request.osc;
        let mut resolved = Self::default();
        resolved.desired.checksum.clone_from(&request.checksum);
        resolved.desired.document = Some(resolved.keep(osc.to_last_applied().into()));
        resolved.desired.containerd.clone_from(&osc.containerd);
        resolved.desired.in_place.clone_from(&osc.in_place);
        for file in osc.files_for(&request.host_name) {
            resolved.add_file(file, request, known);
            let pod = resolved.bytes_of(file.path.as_str()).and_then(|it| static_pods::gated(&file.path, it).ok()?);
            resolved.desired.static_pods.extend(pod);
        }
        let kubelet_config = resolved.bytes_of(KUBELET_CONFIG).filter(|_| osc.in_place.is_some());
        resolved.desired.kubelet = kubelet_config.map(|bytes| KubeletSettings::read(bytes));
        for registry in osc.containerd.iter().flat_map(|containerd| &containerd.registries) {
            let path = format!("{}/{}/hosts.toml", layout::REGISTRY_HOSTS_DIR, registry.upstream).parse()?;
            let origin = Origin::Registry(registry.upstream.clone());
            resolved.add(path, bytes(&containerd::hosts_toml(registry)), HOSTS_TOML_MODE, origin);
        }
        for unit in &osc.units {
            resolved.add_unit(unit).with_context(|| format!("unit {}", unit.name))?;
        }
        Ok(resolved)
    }

    fn add_file(&mut self, file: &File, request: &Request, known: &Desired) {
        let path = file.path.clone();
        match &file.content {
            Content::Inline(bytes) => self.add(path, bytes.clone(), file.mode, Origin::Inline),
            Content::Secret { name, key } => match request.secrets.get(&(name.clone(), key.clone())) {
                Some(bytes) => self.add(path, bytes.clone(), file.mode, Origin::Secret),
                None => {
                    self.unresolved.push(format!("{path} is left as it is: only the agent can read Secret {name}"));
                    self.leave(path, known);
                }
            },
            Content::Image { image, path: inside } => {
                let source = ImageFile { image: image.to_string(), path: inside.clone() };
                let spec = FileSpec { digest: source.unknown_digest(), mode: file.mode, origin: Origin::Image(source) };
                self.desired.files.insert(path, spec);
            }
            Content::None => self.leave(path, known),
        }
    }

    /// A file that is ours stays ours, so that it goes when its entry does.
    fn leave(&mut self, path: NodePath, known: &Desired) {
        match known.files.get(&path) {
            Some(spec) => self.desired.files.extend([(path, spec.clone())]),
            None => self.desired.untouched.extend([path]),
        }
    }

    fn add_unit(&mut self, unit: &Unit) -> Result<()> {
        let file = format!("{}/{}", layout::UNIT_DIR, unit.name);
        if let Some(text) = &unit.content {
            self.add(file.parse()?, bytes(text), UNIT_MODE, Origin::UnitFile(unit.name.clone()));
        }
        for drop_in in &unit.drop_ins {
            let path: NodePath = format!("{file}.d/{}", drop_in.name).parse()?;
            self.add(path, bytes(&drop_in.content), UNIT_MODE, Origin::DropIn(unit.name.clone()));
        }
        let texts = unit.content.iter().chain(unit.drop_ins.iter().map(|drop_in| &drop_in.content));
        let spec = UnitSpec {
            enable: unit.enable.unwrap_or(true),
            stop: unit.stop,
            install: Digest::of(texts.flat_map(|text| install_lines(text)).collect::<Vec<_>>().join("\n")),
            file_paths: unit.file_paths.iter().cloned().collect(),
            expected_on: unit.expected_on,
        };
        self.desired.units.insert(unit.name.clone(), spec);
        Ok(())
    }
}

fn bytes(text: &str) -> Arc<[u8]> {
    text.as_bytes().into()
}

fn install_lines(text: &str) -> impl Iterator<Item = &str> {
    let mut section = "";
    text.lines().map(str::trim).filter(move |line| {
        if line.starts_with('[') {
            section = line;
        }
        section == "[Install]" && line.contains('=') && !line.starts_with(['#', ';'])
    })
}
