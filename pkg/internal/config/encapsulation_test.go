package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestEncapsulationIsReadWithItsUsualPortOrAnother(t *testing.T) {
	for text, want := range map[string]Encapsulation{
		"vxlan":        {VXLAN, 4789},
		"vxlan:0":      {VXLAN, 4789},
		"VXLAN:8472":   FlannelVXLAN,
		"geneve":       {Geneve, 6081},
		"geneve:65535": {Geneve, 65535},
		"gre":          {GRE, 0},
		"gre:0":        {GRE, 0},
	} {
		for _, text := range []string{text, want.String()} {
			if got, err := ParseEncapsulation(text); got != want || err != nil {
				t.Errorf("%q gives %v, %v", text, got, err)
			}
		}
	}
}

func TestBadEncapsulationIsRefusedWithExamples(t *testing.T) {
	for _, text := range []string{
		"", ":0", "ipip", "4789", "vxlan:", "vxlan:-1", "vxlan:65536", "vxlan:1:2", "vxlan:udp", "gre:47",
		strings.Repeat("x", 1000),
	} {
		got, err := ParseEncapsulation(text)
		if message := fmt.Sprint(err); got.Valid() || !strings.Contains(message, "such as vxlan") || len(message) > 200 {
			t.Errorf("%q gives %v, %v", text, got, err)
		}
	}
}
