//! Tests the HTML status page in a headless browser.

use super::{HttpService, browser::Browser};
use crate::harness::{TestHarness, USERS_REDIS_MAPPING, wait_until};

const HTML_MAPPING_NAME: &str = "<img src=x onerror=alert(1)>";

fn build_text_condition(selector: &str, text: &str) -> String {
    format!("[...document.querySelectorAll({selector:?})].some((node) => node.textContent.includes({text:?}))")
}

#[tokio::test]
async fn status_page_updates_live_and_escapes_names() {
    let harness = TestHarness::new().await;
    harness.create_users_table(12).await;
    harness.write_mapping(HTML_MAPPING_NAME, &format!("include = ['id', 'plan']\n{USERS_REDIS_MAPPING}")).await;
    let mut server = HttpService::start(&harness, &[]).await;
    assert!(server.get("/").await.head.contains("content-security-policy: default-src 'none'"));
    let url = format!("http://{}/", server.address);
    let mut browser = Browser::open(&url).await;

    for (selector, text) in [("#verdict", "Healthy"), ("h2", "redis"), ("td", HTML_MAPPING_NAME), ("td .badge", "live")]
    {
        browser.wait_until(&build_text_condition(selector, text)).await;
    }
    browser.wait_until(&build_text_condition("td .secondary", "not audited yet")).await;
    harness.execute_sql("UPDATE users SET plan = 'top secret' WHERE id <= 9").await;
    browser.wait_until(&build_text_condition("[data-label='Changes in']", "9")).await;
    browser.wait_until("document.querySelector('[aria-label=Throughput] .line')?.getBBox().height > 0").await;
    browser.wait_until("document.querySelector('[aria-label=Lag] .line')?.getBBox().width > 0").await;

    harness.execute_sql("ALTER TABLE users DROP COLUMN plan").await;
    browser.wait_until(&build_text_condition("#verdict", "An output is stopped")).await;
    browser.wait_until(&build_text_condition(".note", HTML_MAPPING_NAME)).await;
    let html = browser.evaluate("document.body.innerHTML").await.to_string();
    assert!(!html.contains("top secret") && !html.contains("<img"), "{html}");

    let mut backgrounds = Vec::new();
    for (scheme, width) in [("light", 1200), ("dark", 340)] {
        browser.set_color_scheme(scheme).await;
        browser.set_viewport_width(width).await;
        browser.wait_until(&format!("innerWidth === {width} && document.documentElement.scrollWidth <= {width}")).await;
        backgrounds.push(browser.evaluate("getComputedStyle(document.body).backgroundColor").await);
    }
    assert_ne!(backgrounds[0], backgrounds[1]);

    let urls = browser.list_request_urls().await;
    assert!(urls.len() > 1 && urls.iter().all(|request_url| request_url.starts_with(&url)), "{urls:?}");
    assert_eq!(browser.list_page_errors().await, [""; 0]);

    // A frame violates the policy. This also shows that the browser reports errors.
    browser.evaluate("void document.body.append(Object.assign(document.createElement('iframe'), { src: '/' }))").await;
    wait_until("the policy violation is reported", async || !browser.list_page_errors().await.is_empty()).await;

    server.service.kill();
    browser.wait_until(&build_text_condition("#verdict", "No response")).await;
}
