package config

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// schemaOf returns what the chart's schema must say about a setting.
func schemaOf(o option) string {
	ref := func(name string) string { return fmt.Sprintf(`{"$ref": "#/definitions/%s"}`, name) }
	oneOf := func(choices string) string {
		return fmt.Sprintf(`{"type": ["string", "null"], "pattern": "^(?i:%s)$"}`, choices)
	}
	settings := defaults()
	_, numberErr := strconv.Atoi(o.value(&settings).get())
	choices := regexp.MustCompile("`(\\w+(?:\\|\\w+)+)`").FindStringSubmatch(o.usage)
	switch {
	case o.kind() == kindBool:
		return ref("settingSwitch")
	case o.kind() == kindList:
		return ref("settingList")
	case numberErr == nil:
		return ref("settingNumber")
	case choices != nil:
		return oneOf(choices[1])
	case o.key == "logLevel":
		return oneOf("debug|info|warn|warning|error|")
	}
	return ref("scalar")
}

func TestTheChartsSchemaHasEachSetting(t *testing.T) {
	const path = "../../../deploy/chart/values.schema.json"
	type object struct{ Properties map[string]json.RawMessage }
	var schema struct {
		Properties  struct{ Settings object }
		Definitions struct{ Profile object }
	}
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, &schema)
	}
	if err != nil {
		t.Fatal(err)
	}
	compare := func(where string, have object, want map[string]string, others ...string) {
		texts := map[string]string{}
		for key, text := range have.Properties {
			texts[key] = string(text)
		}
		for _, key := range others {
			delete(texts, key)
		}
		if diff := cmp.Diff(texts, want); diff != "" {
			t.Errorf("change %s in %s (-remove +add):\n%s", where, path, diff)
		}
	}

	settings, profile := map[string]string{}, map[string]string{}
	for _, o := range options {
		settings[o.key] = schemaOf(o)
		if !o.clusterWide {
			profile[o.key] = fmt.Sprintf(`{"$ref": "#/properties/settings/properties/%s"}`, o.key)
		}
	}
	compare("settings", schema.Properties.Settings, settings, "profiles", "confirm")
	compare("profile", schema.Definitions.Profile, profile, "name", "nodeSelector")
}
