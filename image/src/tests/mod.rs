//! Whole pulls against registries on loopback.

#[test]
fn pulls_can_be_spawned() {
    fn spawn(_: impl Future + Send) {}
    let root = host::Root::at("/nonexistent");
    spawn(crate::Puller::new(&root, Default::default()).pull(&"a".parse().unwrap(), &[]));
    spawn(crate::probe(&root, "", &[]));
    spawn(crate::download(&root, "", host::Digest::of(""), "".as_ref()));
}
