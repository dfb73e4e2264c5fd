//! Workflow files, as users write them.

use gridlore_formats::Source;
use gridlore_workflow::{Workflow, file};

fn read(text: &str) -> Result<Workflow, String> {
    file::read(&Source::new("w.toml", text)).map_err(|problem| problem.to_string())
}

const FAN: &str = r#"
[lists]
sample = ["a", "b; rm x"]
part = 2
[tasks.split]
each = ["sample", "part"]
inputs = "in/{sample}"
outputs = "parts/{sample}.{part}"
command = "awk '{print}' {inputs} > {outputs} # ${sample}"
[tasks.join]
each = "sample"
inputs = ["./parts/{sample}.{part}"]
outputs = ["{sample}.all"]
command = ["cat", "{inputs}", "-o={outputs}"]
[tasks.count]
inputs = "parts"
after = "join"
command = "true"
"#;

#[test]
fn lists_fan_out_and_gather_and_their_values_stay_text() {
    let workflow = read(FAN).unwrap();
    let [.., split, _, join, count] = &workflow.steps[..] else { panic!() };
    assert_eq!(
        split.tasks[0].command[2],
        "awk '{print}' 'in/b; rm x' > 'parts/b; rm x.1' # ${sample}"
    );
    assert_eq!(
        join.tasks[0].command,
        ["cat", "parts/b; rm x.0", "parts/b; rm x.1", "-o=b; rm x.all"]
    );
    assert_eq!(
        (join.makers().collect::<Vec<_>>(), count.makers().count(), &count.after[..]),
        (vec![2, 3], 4, &[4, 5][..])
    );
    assert_eq!(
        (split.results.len(), &join.results[..], workflow.sources().len()),
        (0, &["b; rm x.all".to_owned()][..], 2)
    );
    assert_eq!(read(&format!("\u{feff}{}", FAN.replace('\n', "\r\n"))), Ok(workflow));
}

#[test]
fn mistakes_are_named_with_their_place() {
    let cases = [
        (
            "in/{sample}",
            "in/{sampel}",
            "w.toml:5: task `split`: `in/{sampel}` names no list; did you mean",
        ),
        ("in/{sample}", "{sample}.all", "in a cycle: `"),
        ("in/{sample}", "../x", "must be below"),
        ("[\"{sample}.all\"]", "'all'", "`join.a` and `join.b; rm x` both make all"),
        ("[\"{sample}.all\"]", "'parts/a.0/{sample}'", "inside a folder that `split.a.0` makes"),
        ("after = \"join\"", "after = 'jion'", "there is no task `jion`"),
        ("after = \"join\"", "memory = 4", "w.toml:17:"),
        ("after = \"join\"", "ouputs = 'x'", "unknown field `ouputs`"),
        ("command = \"true\"", "", "task `count`: it has no `command`"),
        ("part = 2", "part = 100000", "at most 100000 tasks"),
        ("[lists]", "version = 2\n[lists]", "reads version 1"),
    ];
    for (old, new, expected) in cases {
        let error = read(&FAN.replace(old, new)).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
    let vast = "[lists]\na = 100000\nb = 100000\n[tasks.t]\ncommand = 'true'\ninputs = '{a}.{b}'";
    assert!(read(vast).unwrap_err().contains("larger than 64 MiB"));
}
