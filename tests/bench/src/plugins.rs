pub fn run(_bench: &crate::Bench) {}
