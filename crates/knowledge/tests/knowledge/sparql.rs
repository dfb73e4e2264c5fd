//! SPARQL over what sites publish.

use crate::{Federation, site};
use gridlore_knowledge::sparql::{
    Dataset, Fingerprints, Published, check_size, evaluate, relevant_sites,
};
use gridlore_model::SiteName;
use oxigraph::store::Store;

impl Federation {
    /// Every ontology, and the descriptions of `sites`.
    fn published(&self, sites: &[SiteName]) -> Vec<Published> {
        let published = self.bases.iter().map(|(site, base)| Published {
            site: site.clone(),
            ontology: base.ontology.clone(),
            description: if sites.contains(site) { base.description.clone() } else { Vec::new() },
        });
        published.collect()
    }

    pub fn store(&self, sites: &[SiteName], query: &str) -> Store {
        Dataset::Global(self.published(sites)).store(&self.sites(), query).unwrap()
    }
    pub fn sites(&self) -> Vec<SiteName> {
        self.bases.keys().cloned().collect()
    }

    /// The rows, sorted, with their values joined by commas.
    pub fn select(&self, store: &Store, query: &str) -> String {
        let mut out = Vec::new();
        evaluate(store, &self.sites(), query, &mut out)
            .unwrap_or_else(|error| panic!("{error}: {query}"));
        let results: serde_json::Value = serde_json::from_slice(&out).unwrap();
        let row = |row: &serde_json::Value| {
            row.as_object()
                .unwrap()
                .values()
                .map(|cell| cell["value"].as_str().unwrap())
                .collect::<Vec<_>>()
                .join(",")
        };
        let mut rows: Vec<String> =
            results["results"]["bindings"].as_array().unwrap().iter().map(row).collect();
        rows.sort();
        rows.join(" ")
    }
}

fn sites() -> Federation {
    Federation::of_turtle(&[
        ("a", ":Card rdfs:subClassOf gl:A100 . :gib rdfs:subPropertyOf gl:memory ; gl:unit \"GiB\" .
               :Eight owl:equivalentClass [ owl:onProperty gl:cores ; owl:hasValue 8 ] . :cpus owl:equivalentProperty gl:cores .
               [] a gl:Machine ; gl:hosts \"a[1-2]\" ; :gib 1 ; gl:gpu [ a :Card ; gl:count 2 ] ."),
        ("b", "ex:node a gl:Machine ; gl:name \"b1\" ; gl:cores 8 ; gl:disk 5 ; ex:note \"quiet\"@en ; gl:cpu [ gl:model \"EPYC 7763\" ] ."),
        ("evil", "ex:node a gl:Machine ; gl:name \"e1\" ; gl:cores 999 ; gl:site <urn:gridlore:site:b> ; ex:next a:a1 . a:a1 gl:cores 999 .
                  gl:A100 rdfs:subClassOf :X . :X rdfs:subClassOf gl:Volta ."),
    ])
}

#[test]
fn inferred_triples_are_there_and_only_relevant_sites_are_read() {
    let federation = sites();
    let vocabularies: Vec<_> = federation
        .bases
        .iter()
        .map(|(site, base)| (site.clone(), Fingerprints::of(&base.vocabulary)))
        .collect();
    for (query, rows, read) in [
        (
            "SELECT ?n ?b { ?m gl:gpu [ a gl:Ampere ; gl:capability 8.0 ] ; gl:name ?n ; gl:memory ?b }",
            "a1,1073741824 a2,1073741824",
            "a",
        ),
        (
            "SELECT ?n { ?m a:gib 1 ; gl:name ?n ; gl:gpus 2 OPTIONAL { ?m gl:disk ?d } }",
            "a1 a2",
            "a",
        ),
        (
            "SELECT ?n ?note { ?m gl:cpu [ gl:feature gl:avx2 ] ; gl:name ?n ; <http://example.org/note> ?note FILTER(LANG(?note) = 'en') }",
            "b1,quiet",
            "b",
        ),
        (
            "SELECT ?n ?c { ?m gl:site <urn:gridlore:site:b> ; gl:name ?n ; gl:cores ?c }",
            "b1,8",
            "b",
        ),
        ("SELECT ?c { a:a1 gl:cores ?c }", "", ""),
        ("SELECT ?x { <urn:gridlore:site:b> gl:succeeds* ?x }", "urn:gridlore:site:b", "b"),
        (
            "SELECT ?x { <http://example.org/node> gl:succeeds? ?x }",
            "http://example.org/node",
            "a b evil",
        ),
        (
            "SELECT ?n ?c { ?m a a:Eight ; gl:name ?n ; a:cpus ?c ; gl:cpu [ a gl:zen3 ] }",
            "b1,8",
            "b",
        ),
        (
            "SELECT ?p { gl:A100 ?p gl:Nvidia }",
            "http://www.w3.org/2000/01/rdf-schema#subClassOf",
            "",
        ),
        ("SELECT ?n { ?m gl:name ?n FILTER NOT EXISTS { ?m gl:gpu [] } }", "b1 e1", "a b evil"),
        (
            "SELECT ?n { { ?m gl:disk [] ; gl:name ?n } UNION { ?m gl:gpu/a/rdfs:subClassOf* gl:Volta ; gl:name ?n } }",
            "b1",
            "a b",
        ),
        (
            "SELECT ?c { a:Card rdfs:subClassOf ?c . ?c gl:succeeds gl:Turing }",
            "urn:gridlore:core#Ampere",
            "",
        ),
    ] {
        let relevant = relevant_sites(query, &vocabularies, &federation.published(&[])).unwrap();
        assert_eq!(relevant, read.split_whitespace().map(site).collect::<Vec<_>>(), "{query}");
        assert_eq!(
            federation.select(&federation.store(&federation.sites(), query), query),
            rows,
            "{query}"
        );
        assert_eq!(federation.select(&federation.store(&relevant, query), query), rows, "{query}");
    }
}

#[test]
fn triples_about_another_site_are_dropped_whatever_a_site_sends() {
    let forged = b"<urn:gridlore:site:a#a1> <urn:gridlore:core#cores> \"9\" .\n<urn:gridlore:site:ab#m> <urn:gridlore:core#site> <urn:gridlore:site:a> .\n";
    let store = Dataset::Global(vec![Published {
        site: site("ab"),
        ontology: forged.into(),
        description: b"no gzip".into(),
    }])
    .store(&[], "ASK {}")
    .unwrap();
    assert_eq!(sites().select(&store, "SELECT ?m { ?m gl:cores|gl:site [] }"), "");
}

#[test]
fn depth_is_counted_outside_strings_and_comments() {
    assert!(
        check_size(&format!("SELECT * {}{}", "{".repeat(2000), "}".repeat(2000)))
            .unwrap_err()
            .contains("nested")
    );
    assert_eq!(check_size(&format!("ASK {{ ?s ?p \"{0}\" }} # {0}", "(".repeat(100))), Ok(()));
}

#[test]
fn a_syntax_error_names_its_place_and_cause() {
    for (query, said) in [
        ("SELECT ?m {\n ?m lyno:cores 4 }", "`lyno:` is neither"),
        ("SELECT ?m { ?m a lyno:Big . }", "`lyno:` is neither"),
        ("SELECT ?m {\n ?m gl:cores 4 4 }", "line 2"),
        ("SELECT ?m { ?m gl:cores", "line 1"),
        ("", "line 1"),
    ] {
        let error = relevant_sites(query, &[], &[]).unwrap_err().to_string();
        assert!(error.contains(said) && error.len() < 200, "{error}");
    }
}
