//! Checks on the agent's own files. With a bad one it could not run, and so never take the correction.

use std::path::Path;

use host::layout;
use x509_parser::pem::Pem;

use crate::{
    config::{self, Config},
    osc::{Content, Osc},
    yaml::Problem,
};

/// What is wrong with the agent's config and CA bundle, where the document holds them.
pub fn problems_for_the_agent(osc: &Osc, config_dir: &Path) -> Vec<Problem> {
    let mut problems = Vec::new();
    for file in &osc.files {
        let Content::Inline(bytes) = &file.content else { continue };
        let mut refuse = |message| problems.push(Problem { field: format!("the content of {}", file.path), message });
        if config::is_config_file(&file.path, config_dir) {
            Config::decode(bytes).err().into_iter().flat_map(|it| it.0).for_each(|problem| refuse(problem.to_string()));
        } else if file.path.as_str() == layout::CLUSTER_CA
            && !Pem::iter_from_buffer(bytes).map_while(Result::ok).any(|block| block.parse_x509().is_ok())
        {
            refuse("there is no certificate in it: give the cluster's CA bundle in PEM form".to_owned());
        }
    }
    problems
}
