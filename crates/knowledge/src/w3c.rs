//! The terms of RDF, RDFS, OWL and XML Schema that the reasoner reads.

macro_rules! vocabulary {
    ($module:ident, $namespace:literal, $($constant:ident $name:literal),*) => {
        pub mod $module {
            pub const NAMESPACE: &str = $namespace;
            $(pub const $constant: gridlore_model::Term = gridlore_model::Term::foreign(concat!("<", $namespace, $name, ">"));)*
        }
    };
}

vocabulary!(rdf, "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    TYPE "type", FIRST "first", REST "rest", NIL "nil", PROPERTY "Property");
vocabulary!(rdfs, "http://www.w3.org/2000/01/rdf-schema#",
    SUB_CLASS_OF "subClassOf", SUB_PROPERTY_OF "subPropertyOf", LABEL "label", COMMENT "comment");
vocabulary!(owl, "http://www.w3.org/2002/07/owl#",
    CLASS "Class", THING "Thing", SAME_AS "sameAs", INTERSECTION_OF "intersectionOf",
    UNION_OF "unionOf", ON_PROPERTY "onProperty", SOME_VALUES_FROM "someValuesFrom",
    HAS_VALUE "hasValue", WITH_RESTRICTIONS "withRestrictions", ON_DATATYPE "onDatatype",
    MEMBERS "members", EQUIVALENT_CLASS "equivalentClass");
vocabulary!(xsd, "http://www.w3.org/2001/XMLSchema#",);

/// The name of a term of one of these four vocabularies, which never clash.
pub fn name(term: &gridlore_model::Term) -> Option<&str> {
    let iri = term.as_str().strip_prefix('<')?.strip_suffix('>')?;
    [rdf::NAMESPACE, rdfs::NAMESPACE, owl::NAMESPACE, xsd::NAMESPACE]
        .iter()
        .find_map(|space| iri.strip_prefix(space))
}
