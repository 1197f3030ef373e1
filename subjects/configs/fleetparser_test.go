package configs

import "testing"

func TestFleetParserReusesUnchangedConfigs(t *testing.T) {
	document := func(action string) []byte {
		return []byte(`{"config":{"network_policy":{"defaultAction":"` + action + `"}}}`)
	}
	var parser FleetParser
	first, err := parser.Parse(map[string][]byte{"same": document("deny"), "edited": document("deny"), "gone": document("deny")})
	if err != nil {
		t.Fatal(err)
	}
	if _, err := parser.Parse(map[string][]byte{"same": document("maybe")}); err == nil {
		t.Fatal("a bad config was taken")
	}
	next, err := parser.Parse(map[string][]byte{"same": document("deny"), "edited": document("allow")})
	if err != nil {
		t.Fatal(err)
	}
	if len(next.configs) != 2 || &next.configs["same"].Config[0] != &first.configs["same"].Config[0] || !next.configs["edited"].Policy().DefaultAllow() {
		t.Error("want the unchanged config shared, the edited one new, and the third gone")
	}
}
