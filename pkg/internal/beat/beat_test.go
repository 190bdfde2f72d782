package beat

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestWorkThatStartsApartFallsDueTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slow := <-Next(3 * time.Second)
		time.Sleep(2300 * time.Millisecond)
		if quick := <-Next(time.Second); quick.Sub(slow) != 3*time.Second {
			t.Errorf("the quick beat comes %s after the slow one", quick.Sub(slow))
		}
		if wait := Until(3 * time.Second); wait != 3*time.Second {
			t.Errorf("on a beat, the next is %s away", wait)
		}
	})
}
